"""An HTTP server's life: it serves until a signal or a failure, finishes what is open, and stops."""

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Protocol

import uvicorn
import uvloop
from fastapi import APIRouter

from splitserve.api.access import AccessRules
from splitserve.api.app import build_app
from splitserve.api.status import Probes
from splitserve.frontend.service import Frontend
from splitserve.launch.command import write_line
from splitserve.launch.credentials import accepting_context
from splitserve.launch.listener import BACKLOG, Listener
from splitserve.options import HttpOptions
from splitserve.progress import erase_bar

logger = logging.getLogger(__name__)

DRAIN_POLL_INTERVAL_S = 0.1
ROTATION_POLL_INTERVAL_S = 0.5
LAST_WRITE_TIMEOUT_S = 5
KEEP_ALIVE_TIMEOUT_S = 75  # above common clients' own, or they would reuse a connection just as it closes


class Site(Protocol):
    """What an HTTP server stands in front of: a worker's own engines, or a router's workers."""

    frontend: Frontend
    probes: Probes
    routes: list[APIRouter]
    allows_control: bool

    @property
    def is_asked_to_drain(self) -> bool:
        """By another machine of the same worker. It counts as no signal, since this one's own may come too."""

    async def run(self) -> None:
        """Never returns. Raises `StartupError` when the site cannot go on."""

    async def begin_drain(self) -> None:
        """Tell other frontends to take their requests elsewhere."""

    async def has_remote_work(self) -> bool:
        """Whether other frontends still have requests here."""

    async def close(self) -> None: ...


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would close the port at once, and probes must be answered during a drain.
        yield

    def stop_keeping_connections(self) -> None:
        """Each is closed after its next response, which says so. Closing an idle one could cross a request."""
        header = (b"connection", b"close")
        self.config.encoded_headers.append(header)  # uvicorn makes the others from these, once a second
        self.server_state.default_headers.append(header)


class _Signals:
    def __init__(self) -> None:
        self.count = 0
        self._came = asyncio.Event()

    def add(self) -> None:
        self.count += 1
        self._came.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._came.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_POLL_INTERVAL_S):
                    await self._came.wait()


def serve_http(listener: Listener, make_site: Callable[[], Site], options: HttpOptions) -> None:
    uvloop.run(_serve(listener, make_site, options))


async def _serve(listener: Listener, make_site: Callable[[], Site], options: HttpOptions) -> None:
    signals = _Signals()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.add)
    site = make_site()
    server = _Uvicorn(_config(listener, site, options))
    serving = asyncio.create_task(server.serve([listener.socket]))
    erase_bar()
    write_line(f"Listening on {listener.url}", sys.stdout)
    running = asyncio.create_task(site.run())
    stopping = asyncio.create_task(_drain_on_signal(site, server, signals, options))
    rotating = asyncio.create_task(_follow_rotation(listener))
    try:
        done, _ = await asyncio.wait([serving, running, stopping, rotating], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        running.cancel()
        stopping.cancel()
        rotating.cancel()
        await site.close()
        server.should_exit = True
        await serving
        site.frontend.request_log.close()  # only now has the last request ended
        site.frontend.tracer.close()


def _config(listener: Listener, site: Site, options: HttpOptions) -> uvicorn.Config:
    rules = AccessRules(listener.api_key, listener.admin_key, site.allows_control, listener.is_loopback)
    config = uvicorn.Config(
        build_app(site.frontend, site.probes, rules, site.routes, options.sse_keep_alive_interval),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
        timeout_graceful_shutdown=LAST_WRITE_TIMEOUT_S,
    )
    if listener.certificate is not None:
        config.load()
        config.ssl = accepting_context(listener.certificate)
    return config


async def _follow_rotation(listener: Listener) -> None:
    while True:
        await asyncio.sleep(ROTATION_POLL_INTERVAL_S)
        await asyncio.to_thread(listener.refresh)


async def _drain_on_signal(site: Site, server: _Uvicorn, signals: _Signals, options: HttpOptions) -> None:
    await signals.until(lambda: signals.count > 0 or site.is_asked_to_drain)
    server.stop_keeping_connections()
    max_signals = 1  # that do not cut the drain short
    if options.shutdown_delay:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(options.shutdown_delay):
                await signals.until(lambda: signals.count > 1)
            max_signals = 2
    timeout_s = options.drain_timeout
    site.frontend.refusal = "the server is shutting down"
    logger.info("Shutting down once open requests have finished; a second signal cuts them off")
    try:
        async with asyncio.timeout(timeout_s):
            await site.begin_drain()
            while signals.count <= max_signals and (site.frontend.num_open_calls or await site.has_remote_work()):  # noqa: ASYNC110
                await asyncio.sleep(DRAIN_POLL_INTERVAL_S)
    except TimeoutError:
        logger.warning("Cutting off the requests that are still open after --drain-timeout (%g s)", timeout_s)
