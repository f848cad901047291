"""How a router finds workers. A source yields whole `ServiceState`s, and `follow_service` makes the pool match."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import msgspec

from splitserve.errors import StartupError
from splitserve.options import Role
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.endpoints import tcp_endpoint
from splitserve.protocol.service import ServiceState, WorkerAddress
from splitserve.routing.link import LinkError
from splitserve.routing.pool import EnginePool
from splitserve.routing.worker import Listing, WorkerSpec

logger = logging.getLogger(__name__)

FILE_POLL_INTERVAL_S = 0.2
HTTP_TIMEOUT_S = 5.0


class EnginePort(msgspec.Struct):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    host: str | None = None  # if it is on another node


class EnginesReply(msgspec.Struct):
    """The body of a worker's `GET /engines`."""

    pid: int
    engines: list[EnginePort]


@dataclass(frozen=True)
class WorkerHint:
    """What the command line says about a worker, besides its URL."""

    role: Role | None = None
    bootstrap_port: int | None = None


def is_worker_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and bool(httpx.URL(url))
    except (ValueError, httpx.InvalidURL):
        return False


async def fixed_workers(urls: list[str]) -> AsyncIterator[ServiceState]:
    yield ServiceState(workers=tuple(WorkerAddress(url=url) for url in urls))


async def watch_file(path: Path) -> AsyncIterator[ServiceState]:
    """The file must be sound at the start. Later, a damaged or missing one leaves the last good state in force."""
    state = _read_state(path)
    yield state
    last_problem = None
    while True:
        await asyncio.sleep(FILE_POLL_INTERVAL_S)
        try:
            latest = _read_state(path)
        except StartupError as error:
            if str(error) != last_problem:
                logger.warning("%s; keeping the workers as they are", error)
            last_problem = str(error)
            continue
        last_problem = None
        if latest != state:
            state = latest
            yield state


async def follow_service(
    states: AsyncIterator[ServiceState],
    hints: Mapping[str, WorkerHint],
    pool: EnginePool,
    on_state: Callable[[ServiceState], None],
) -> None:
    """Runs until it is cancelled, since workers need their HTTP client even after the last state."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with httpx.AsyncClient(timeout=HTTP_TIMEOUT_S, limits=limits, trust_env=False) as client:
        async for state in states:
            on_state(state)
            addresses = {address.url: address for address in state.workers}
            for url, worker in list(pool.workers.items()):
                if url not in addresses or addresses[url].revision != worker.spec.revision:
                    pool.remove(url)
            for url, address in addresses.items():
                if url not in pool.workers:
                    hint, list_engines = hints.get(url, WorkerHint()), functools.partial(_list_engines, client, url)
                    pool.add(WorkerSpec(url, list_engines, hint.role, hint.bootstrap_port, revision=address.revision))
                pool.workers[url].set_terminating(address.terminating)
        await asyncio.Event().wait()


def _read_state(path: Path) -> ServiceState:
    try:
        state = msgspec.json.decode(path.read_bytes(), type=ServiceState)
    except OSError as error:
        raise StartupError(f"--service-file: cannot read {path}: {error.strerror}") from None
    except UNREADABLE as error:
        raise StartupError(f"--service-file: {path} is not valid: {error}") from None
    for worker in state.workers:
        if not is_worker_url(worker.url):
            raise StartupError(f"--service-file: {worker.url!r} in {path} is not a URL like http://host:port")
    return state


async def _list_engines(client: httpx.AsyncClient, url: str) -> Listing | None:
    try:
        response = await client.get(f"{url.rstrip('/')}/engines")
    except httpx.HTTPError as error:
        raise LinkError(f"GET /engines failed: {str(error) or type(error).__name__}") from None
    if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
        return None
    try:
        reply = msgspec.json.decode(response.content, type=EnginesReply)
    except UNREADABLE:
        raise LinkError(
            f"GET /engines gave {response.status_code} and no engines; is it a Splitserve worker?"
        ) from None
    return Listing(reply.pid, tuple(tcp_endpoint(each.host or response.url.host, each.port) for each in reply.engines))
