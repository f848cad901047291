"""The operator's process. kopf only watches: its handlers put a key on our queue, and it writes nothing."""

import asyncio
import contextlib
import logging
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import kopf

from splitserve.errors import StartupError
from splitserve.protocol.service import SERVICE_LABEL
from splitserve_operator.controller import metrics
from splitserve_operator.controller.api import Api, ApiError
from splitserve_operator.controller.lease import RENEW_PERIOD_S, Lease
from splitserve_operator.controller.loop import NUM_WORKERS, Controller
from splitserve_operator.controller.observe import WATCHED_KINDS
from splitserve_operator.controller.queue import Cause, Key, WorkQueue
from splitserve_operator.controller.reconcile import Reconciler
from splitserve_operator.manifests import API_VERSION, API_VERSIONS
from splitserve_operator.settings import Settings

logger = logging.getLogger(__name__)

_LONGEST_RECONCILE_S = 300


@dataclass(frozen=True)
class ProcessOptions:
    lease_namespace: str
    namespaces: tuple[str, ...]  # none means all
    resync_s: float
    health_url: str | None
    metrics_port: int | None


def run_operator(settings: Settings, options: ProcessOptions) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # it reports every event that was handled
    logging.getLogger("kopf.activities").setLevel(logging.WARNING)
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    api = Api()
    lease = Lease(api, options.lease_namespace, identity=f"{socket.gethostname()}-{secrets.token_hex(4)}")
    metrics.IS_LEADER.set_function(lambda: lease.is_held)
    if options.metrics_port is not None:
        metrics.serve(options.metrics_port)
    try:
        # On its way out this waits for its threads, so no write is under way when the Lease is released.
        asyncio.run(_operate(api, lease, Reconciler(api, lease, settings), options))
    finally:
        with contextlib.suppress(ApiError):
            lease.release()


async def _operate(api: Api, lease: Lease, reconciler: Reconciler, options: ProcessOptions) -> None:
    # The default has few threads on a small node, and the Lease must never wait for one.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NUM_WORKERS + 4))
    controller = Controller(api, reconciler, options.namespaces, options.resync_s)
    stop = asyncio.Event()
    leading = asyncio.create_task(_lead(lease, controller))
    leading.add_done_callback(lambda _: stop.set())
    async with contextlib.aclosing(controller):
        await kopf.operator(
            registry=_registry(api, controller.queue),
            settings=_kopf_settings(),
            standalone=True,
            clusterwide=not options.namespaces,
            namespaces=options.namespaces,
            liveness_endpoint=options.health_url,
            stop_flag=stop,
        )
    if leading.done() and not leading.cancelled():
        leading.result()
        raise StartupError("lost the Lease, so another operator may be acting; exiting")


async def _lead(lease: Lease, controller: Controller) -> None:
    """Wait for the Lease, then work for as long as it is held."""
    logger.info("waiting for the Lease")
    await _claim_until(lease, is_held=True)
    logger.info("holding the Lease")
    async with asyncio.TaskGroup() as group:
        working = group.create_task(controller.run())
        await _claim_until(lease, is_held=False)
        working.cancel()


async def _claim_until(lease: Lease, *, is_held: bool) -> None:
    while True:
        try:
            await asyncio.to_thread(lease.claim)
        except ApiError as error:
            logger.warning("cannot claim the Lease: %s", error)
        if lease.is_held == is_held:
            return
        await asyncio.sleep(RENEW_PERIOD_S)


def _registry(api: Api, queue: WorkQueue) -> kopf.OperatorRegistry:
    """`on.event` alone: kopf's other handlers would add annotations and finalizers to users' objects."""
    registry = kopf.OperatorRegistry()

    async def on_service(*, meta: kopf.Meta, status: kopf.Status, **_: Any) -> None:
        is_edit = meta.get("generation") != status.get("observedGeneration")
        queue.add(Key(meta["namespace"], meta["name"]), Cause.EDIT if is_edit else Cause.CHANGE)

    async def on_child(*, meta: kopf.Meta, resource: kopf.Resource, **_: Any) -> None:
        api.hear_of(str(resource.kind), meta)
        if service := meta.labels.get(SERVICE_LABEL):
            queue.add(Key(meta["namespace"], service), Cause.CHANGE)

    async def check_progress(**_: Any) -> None:
        if queue.longest_run_s > _LONGEST_RECONCILE_S:
            raise kopf.PermanentError("a reconcile is stuck")

    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.probe(registry=registry)(check_progress)
    kopf.on.event(API_VERSION, "inferenceservices", registry=registry)(on_service)
    for kind in WATCHED_KINDS:
        kopf.on.event(API_VERSIONS[kind], kind, id=kind, registry=registry)(on_child)
    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 500
    for kind in WATCHED_KINDS:
        settings.watching.label_selectors[API_VERSIONS[kind], kind] = SERVICE_LABEL
    return settings
