"""Ties a frontend to engines of its own."""

import asyncio
import os
from typing import NoReturn

from splitserve.engine.group import EngineAddress, Engines
from splitserve.errors import StartupError
from splitserve.frontend.service import Frontend
from splitserve.options import RoutingOptions, ServeOptions
from splitserve.protocol.secret import ClusterSecret
from splitserve.routing.link import LinkError
from splitserve.routing.worker import Listing, WorkerSpec

START_TIMEOUT_S = 6 * 3600.0  # it includes the download
RELINK_TIMEOUT_S = 60.0  # how long requests wait for an engine that has stopped answering
EXIT_POLL_INTERVAL_S = 0.1


class LocalEngine:
    def __init__(self, engines: Engines, options: ServeOptions) -> None:
        self.frontend = Frontend(
            ClusterSecret.load(options.cluster.cluster_secret_file if options.parallel.nnodes > 1 else None),
            engine_type=options.handoff.role,
            routing=RoutingOptions(worker_wait_timeout=RELINK_TIMEOUT_S, policy=options.parallel.policy),
            bootstrap_port=options.handoff.disaggregation_bootstrap_port,
            metrics=options.metrics,
            request_log=options.request_log,
            trace=options.trace,
        )
        self.frontend.refusal = "the model is loading"
        self.addresses: list[EngineAddress] = []
        self._engines = engines
        if not options.frontend.skip_tokenizer_init:
            self.frontend.catalog.preload()

    async def connect(self, url: str) -> None:
        """Wait until the engines serve."""
        self.addresses = await asyncio.to_thread(self._engines.wait_ready, START_TIMEOUT_S)
        try:
            await self.frontend.pool.add_now(WorkerSpec(url, self._list_engines, is_own=True))
        except LinkError as error:
            raise StartupError(f"the engine started, but does not answer: {error}") from None
        self.frontend.refusal = None

    async def watch(self) -> NoReturn:
        """When an engine dies, fail the requests and raise."""
        while (cause := self._engines.problem) is None:  # noqa: ASYNC110 (a process offers no event)
            await asyncio.sleep(EXIT_POLL_INTERVAL_S)
        self.frontend.dump_crash(cause)
        self.frontend.fail(cause)
        raise StartupError(cause)

    async def close(self) -> None:
        await self.frontend.close()
        self._engines.stop()

    async def _list_engines(self) -> Listing:
        return Listing(os.getpid(), tuple(each.endpoint for each in self.addresses))
