"""Ties a frontend to an engine process of its own."""

import asyncio
import os
from typing import NoReturn

from splitserve.engine.process import EngineProcess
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
    def __init__(self, process: EngineProcess, options: ServeOptions) -> None:
        self.frontend = Frontend(
            ClusterSecret(),
            engine_type=options.handoff.role,
            routing=RoutingOptions(worker_wait_timeout=RELINK_TIMEOUT_S, policy="least-load"),
            bootstrap_port=options.handoff.disaggregation_bootstrap_port,
            metrics=options.metrics,
            request_log=options.request_log,
            trace=options.trace,
        )
        self.frontend.refusal = "the model is loading"
        self._process = process
        if not options.frontend.skip_tokenizer_init:
            self.frontend.catalog.preload()

    async def connect(self, url: str) -> int | None:
        """Wait until the engine serves, and give the port at which routers reach it."""
        port = await asyncio.to_thread(self._process.wait_ready, START_TIMEOUT_S)
        try:
            await self.frontend.pool.add_now(WorkerSpec(url, self._list_engines, is_own=True))
        except LinkError as error:
            raise StartupError(f"the engine started, but does not answer: {error}") from None
        self.frontend.refusal = None
        return port

    async def watch(self) -> NoReturn:
        """When the engine dies, fail its requests and raise."""
        while (exit_code := self._process.exit_code) is None:  # noqa: ASYNC110 (the process offers no event)
            await asyncio.sleep(EXIT_POLL_INTERVAL_S)
        cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with status {exit_code}"
        self.frontend.dump_crash(f"the engine {cause}")
        self.frontend.fail(f"the engine {cause}")
        raise StartupError(f"the engine {cause}")

    async def close(self) -> None:
        await self.frontend.close()
        self._process.stop()

    async def _list_engines(self) -> Listing:
        return Listing(os.getpid(), (self._process.endpoint,))
