"""The two things that an HTTP server can stand in front of: its own engine, or a service's workers."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urlsplit

from fastapi import APIRouter

from splitserve.api.information import information_routes
from splitserve.api.status import Probes, router_routes, worker_routes
from splitserve.engine.group import Engines
from splitserve.frontend.engine_metrics import EngineCollector
from splitserve.frontend.generation_probe import GenerationProbe
from splitserve.frontend.information import Information
from splitserve.frontend.reporting import Reporter
from splitserve.frontend.service import Frontend
from splitserve.launch.command import write_line
from splitserve.launch.listener import Listener
from splitserve.launch.local import LocalEngine
from splitserve.options import RouterOptions, ServeOptions, flatten
from splitserve.protocol.calls import BeginDrain, CountSessions
from splitserve.protocol.secret import ClusterSecret
from splitserve.protocol.service import ServiceState
from splitserve.routing.discovery import WorkerHint, follow_service
from splitserve.routing.kv_probe import KvProbes
from splitserve.routing.link import EngineLink, LinkError

logger = logging.getLogger(__name__)

READY_LINE = "The server is fired up and ready to roll!"


class WorkerSite:
    def __init__(self, listener: Listener, engines: Engines, options: ServeOptions) -> None:
        self._engines = engines
        self._engine = LocalEngine(engines, options)
        self._url = listener.url
        self._num_sessions = 0  # as of the drain's last look
        self._watchdog_timeout_s = options.health.watchdog_timeout
        self.frontend = self._engine.frontend
        collector = EngineCollector(self.frontend.pool, self.frontend.catalog)
        self.frontend.metrics.registry.register(collector)
        self.frontend.metrics.refreshers.append(collector.refresh)
        self.probes = Probes(health=self._problem, readiness=self._problem)
        self.routes = [
            worker_routes(self.probes, self._list_engines),
            _information_routes(self.frontend, self.probes, listener, options),
        ]
        self.allows_control = True
        if not (listener.is_loopback or listener.api_key or listener.admin_key):
            logger.warning(
                "Anyone who reaches %s can stop it, replace its weights and make it write files; set --admin-api-key",
                self._url,
            )

    async def run(self) -> None:
        await self._engine.connect(self._url)
        _announce_ready()
        await self._engine.watch()

    @property
    def is_asked_to_drain(self) -> bool:
        return self._engines.is_asked_to_drain

    async def begin_drain(self) -> None:
        await self.frontend.pool.call_all(BeginDrain())

    async def has_remote_work(self) -> bool:
        try:
            statuses = [await link.fetch_status() for link in self.frontend.pool.links]
        except LinkError:
            return False
        # Routers have given up on a stuck engine, though it cannot hear them say so.
        if any((status.num_running or status.num_queued) and not status.is_stuck for status in statuses):
            return True
        counts = [answer.value for answer in await self.frontend.pool.call_all(CountSessions()) if answer.value]
        self._num_sessions = sum(each.num_open for each in counts)
        return any(each.num_leaving for each in counts)

    async def close(self) -> None:
        if self._num_sessions:
            logger.warning("No other engine has taken %d of this worker's sessions, so they end", self._num_sessions)
        await self._engine.close()

    def _list_engines(self) -> list[dict[str, object]]:
        return [{"port": port, **({"host": host} if host else {})} for _, port, host in self._engine.addresses]

    def _problem(self) -> str | None:
        links = self.frontend.pool.links
        if self.frontend.refusal or not links:
            return self.frontend.refusal or "the engine does not answer"
        stalled_s = max(link.status.stalled_s for link in links)
        is_stuck = stalled_s > self._watchdog_timeout_s or any(link.status.is_stuck for link in links)
        return f"the engine has finished no step in {stalled_s:.0f} s" if is_stuck else None


class RouterSite:
    is_asked_to_drain = False

    def __init__(
        self,
        listener: Listener,
        options: RouterOptions,
        states: AsyncIterator[ServiceState],
        hints: Mapping[str, WorkerHint],
    ) -> None:
        secret = ClusterSecret.load(options.routing.cluster_secret_file)
        self.frontend = Frontend(
            secret,
            engine_type="router",
            routing=options.routing,
            metrics=options.metrics,
            request_log=options.request_log,
            trace=options.trace,
        )
        self.frontend.catalog.preload()
        self.frontend.pool.subscribe(self._on_pool_change)
        self.probes = Probes(health=lambda: self.frontend.refusal, readiness=self._unreadiness)
        self._kv_probes = KvProbes(self.frontend.pool, self.frontend.trials)
        self.routes = [
            router_routes(Reporter(self.frontend, self._kv_probes)),
            _information_routes(self.frontend, self.probes, listener, options),
        ]
        self.allows_control = listener.is_loopback or listener.admin_key is not None
        self._states = states
        self._hints = hints
        self._was_ever_ready = False
        self._ready_links: list[EngineLink] = []  # as of the pool's last change

    async def run(self) -> None:
        probing = asyncio.create_task(self._kv_probes.run())
        try:
            await follow_service(self._states, self._hints, self.frontend.pool, self._on_state)
        finally:
            probing.cancel()

    async def begin_drain(self) -> None:
        """Its streams end where they are."""

    async def has_remote_work(self) -> bool:
        return self.frontend.session_moves.is_busy

    async def close(self) -> None:
        await self.frontend.close()

    def _on_state(self, state: ServiceState) -> None:
        self.frontend.served_model_name = state.served_model_name
        self.frontend.adapters.declare(state.adapters)
        self.frontend.trials.follow(state.trial)
        if state.is_idle:
            self._become_ready()

    def _on_pool_change(self) -> None:
        lost = [link.name for link in self._ready_links if not link.is_open and link.load]
        self._ready_links = self.frontend.pool.ready_links
        if lost and not self.frontend.refusal:
            self.frontend.dump_crash(f"lost {', '.join(lost)}")
        if self.frontend.pool.ready_links:
            self._become_ready()

    def _become_ready(self) -> None:
        if not self._was_ever_ready:
            self._was_ever_ready = True
            _announce_ready()

    def _unreadiness(self) -> str | None:
        # A router stays ready with no worker left, since it can hold requests until one is back.
        return self.frontend.refusal or (None if self._was_ever_ready else "no worker is ready yet")


def _information_routes(
    frontend: Frontend, probes: Probes, listener: Listener, options: ServeOptions | RouterOptions
) -> APIRouter:
    own_options = flatten(options) | {"port": urlsplit(listener.url).port}
    information = Information(frontend, own_options, is_router=isinstance(options, RouterOptions))
    return information_routes(information, GenerationProbe(frontend.pool), probes.health)


def _announce_ready() -> None:
    gc.freeze()  # what was imported stays, and scanning it again would pause every stream
    write_line(READY_LINE, sys.stdout)
