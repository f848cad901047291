"""Finds a service's workers through the API server, so that a router keeps serving while the operator is down."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from kubernetes.aio import client, config

from splitserve.errors import StartupError
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.service import (
    FOLLOWER_LABEL,
    HTTP_PORT_NAME,
    REVISION_LABEL,
    ROLE_LABEL,
    SERVICE_LABEL,
    SERVICE_STATE_KEY,
    ServiceState,
    WorkerAddress,
)

logger = logging.getLogger(__name__)

_LIST_TIMEOUT_S = 10.0
# The server ends each watch after this long. That also bounds how long a connection that died in silence goes unseen.
_WATCH_S = 60
_RETRY_S = 1.0

Json = dict[str, Any]


async def watch_service(namespace: str, name: str) -> AsyncIterator[ServiceState]:
    """Yields the whole state whenever it changes. While the API server is away, the last one stands."""
    changed = asyncio.Event()
    leaders = f"{SERVICE_LABEL}={name},{ROLE_LABEL} in (prefill,decode),!{FOLLOWER_LABEL}"
    async with client.ApiClient(await _credentials()) as connection:
        core = client.CoreV1Api(connection)
        pods = _Mirror(
            core.list_namespaced_pod_without_preload_content,
            {"namespace": namespace, "label_selector": leaders},
            changed.set,
        )
        config_maps = _Mirror(
            core.list_namespaced_config_map_without_preload_content,
            {"namespace": namespace, "field_selector": f"metadata.name={name}"},
            changed.set,
        )
        tasks = [asyncio.create_task(mirror.follow()) for mirror in (pods, config_maps)]
        try:
            last_state = None
            await config_maps.has_listed.wait()  # or a revision on trial could pass for a trusted one
            while await changed.wait():
                changed.clear()
                state = service_state(config_maps.objects.get(name, {}), list(pods.objects.values()))
                if state != last_state:
                    yield (last_state := state)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def service_state(config_map: Json, pods: list[Json]) -> ServiceState:
    try:
        state = msgspec.json.decode(config_map.get("data", {}).get(SERVICE_STATE_KEY, "{}"), type=ServiceState)
    except UNREADABLE as error:
        logger.warning("ignoring the service's ConfigMap: %s", error)
        state = ServiceState()
    # A pod that is gone can still be listed with an address that a live one has inherited. The live one comes last.
    addresses = sorted(filter(None, map(_address_of, pods)), key=lambda each: (each.url, not each.terminating))
    return msgspec.structs.replace(state, workers=tuple({address.url: address for address in addresses}.values()))


def _address_of(pod: Json) -> WorkerAddress | None:
    """Ready or not: the router judges a worker sooner by its own link than the kubelet does by a probe."""
    status = pod.get("status", {})
    ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", [])]
    http_port = next((port["containerPort"] for port in ports if port.get("name") == HTTP_PORT_NAME), None)
    if status.get("phase") != "Running" or not status.get("podIP") or http_port is None:
        return None
    host = f"[{status['podIP']}]" if ":" in status["podIP"] else status["podIP"]
    return WorkerAddress(
        url=f"http://{host}:{http_port}",
        terminating="deletionTimestamp" in pod["metadata"],
        revision=pod["metadata"].get("labels", {}).get(REVISION_LABEL, ""),
    )


class _Mirror:
    """A copy of the objects that one list call selects, kept current by a watch."""

    def __init__(self, list_call: Callable[..., Any], selection: Json, on_change: Callable[[], None]) -> None:
        self.objects: dict[str, Json] = {}
        self.has_listed = asyncio.Event()
        self._list_call = list_call
        self._selection = selection
        self._on_change = on_change

    async def follow(self) -> None:
        last_failure = None
        while True:
            try:
                await self._watch_from(await self._list())
                last_failure = None
            except Exception as error:  # whatever went wrong, a router that stopped looking would be worse
                if repr(error) != last_failure:
                    logger.warning("cannot watch %s, and will keep trying: %r", self._selection, error)
                last_failure = repr(error)
            await asyncio.sleep(_RETRY_S if last_failure else _RETRY_S / 10)

    async def _list(self) -> str:
        async with await self._request(_LIST_TIMEOUT_S) as response:
            listing = await response.json()
        self.objects = {item["metadata"]["name"]: item for item in listing["items"]}
        self.has_listed.set()
        self._on_change()
        return str(listing["metadata"]["resourceVersion"])

    async def _watch_from(self, version: str) -> None:
        parameters = {"watch": True, "resource_version": version, "timeout_seconds": _WATCH_S}
        async with await self._request(_WATCH_S + _LIST_TIMEOUT_S, **parameters) as response:
            async for line in response.content:
                event = msgspec.json.decode(line)
                match event["type"]:
                    case "ADDED" | "MODIFIED":
                        self.objects[event["object"]["metadata"]["name"]] = event["object"]
                    case "DELETED":
                        self.objects.pop(event["object"]["metadata"]["name"], None)
                    case "ERROR":  # our version is too old, and a new list mends that
                        return
                self._on_change()

    async def _request(self, timeout_s: float, **parameters: Any) -> Any:
        response = await self._list_call(**self._selection, **parameters, _request_timeout=timeout_s)
        if not response.ok:
            async with response:
                raise ConnectionError(f"the API server answered {response.status}: {await response.text()}")
        return response


async def _credentials() -> Any:
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException:
        try:
            await config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise StartupError(f"--kubernetes-service: not in a pod, and no kubeconfig is usable: {error}") from None
    return configuration
