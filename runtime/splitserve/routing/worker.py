"""Keeps a link open to each engine of one worker, through any number of restarts."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, Protocol
from urllib.parse import urlsplit

from splitserve.errors import StartupError
from splitserve.options import Role
from splitserve.routing.channel import Channel
from splitserve.routing.link import EngineLink, LinkError, News, greet

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
SEARCH_INTERVAL_S = 0.25  # while the worker has no link
UNUSABLE_RETRY_INTERVAL_S = 10.0

State = Literal["starting", "ready", "draining", "unreachable"]


@dataclass(frozen=True)
class Listing:
    pid: int
    endpoints: tuple[str, ...]


@dataclass(frozen=True)
class WorkerSpec:
    url: str
    # Gives None while the worker takes no new work, and raises LinkError if it does not answer.
    list_engines: Callable[[], Awaitable[Listing | None]]
    expected_role: Role | None = None
    bootstrap_port: int | None = None  # overrides the engine's own, which a port mapping may hide
    is_own: bool = False  # this frontend is its server, and has nowhere else to go when it drains or is stuck
    revision: str = ""


@dataclass(frozen=True)
class EngineRow:
    """An entry of `GET /workers`. What only an engine can tell is None until it has."""

    id: str | None
    role: Role | None
    dp_rank: int | None
    url: str
    pid: int | None
    state: State
    running: int
    bootstrap_port: int | None


class WorkerOwner(Protocol):
    def open_channel(self, endpoint: str) -> Channel: ...

    async def prepare(self, link: EngineLink) -> None:
        """Do what must be done before a new link gets requests."""

    def announce_change(self) -> None: ...

    def on_news(self, link: EngineLink, news: News) -> None: ...


class Worker:
    def __init__(self, spec: WorkerSpec, owner: WorkerOwner) -> None:
        self.spec = spec
        self._owner = owner
        self._links: dict[str, EngineLink] = {}  # by endpoint; closed ones stay until the worker lists others
        self._pid: int | None = None
        self._is_terminating = False
        self._is_refusing = False
        self._link_closed = asyncio.Event()

    @property
    def links(self) -> list[EngineLink]:
        return [link for link in self._links.values() if link.is_open]

    @property
    def is_draining(self) -> bool:
        """It has been told to stop. Until then, a pod that is terminating only gets nothing new."""
        return not self.spec.is_own and any(link.info.is_draining for link in self.links)

    @property
    def is_stuck(self) -> bool:
        return not self.spec.is_own and any(link.status.is_stuck for link in self.links)

    @property
    def takes_work(self) -> bool:
        return not (self._is_terminating or self._is_refusing or self.is_draining or self.is_stuck)

    def set_terminating(self, is_terminating: bool) -> None:
        if is_terminating != self._is_terminating:
            self._is_terminating = is_terminating
            self._owner.announce_change()

    def describe(self) -> list[EngineRow]:
        rows = [self._describe(link) for link in self._links.values()]
        return rows or [EngineRow(None, self.spec.expected_role, None, self.spec.url, self._pid, "starting", 0, None)]

    async def supervise(self) -> None:
        last_problem = None
        while True:
            self._link_closed.clear()
            try:
                await self.refresh()
                last_problem = None
            except Exception as error:  # whatever went wrong, nobody else would ever try this worker again
                if str(error) != last_problem:
                    is_surprise = not isinstance(error, LinkError | StartupError)
                    logger.warning("Waiting for worker %s: %s", self.spec.url, error, exc_info=is_surprise)
                last_problem = str(error)
                await asyncio.sleep(SEARCH_INTERVAL_S if isinstance(error, LinkError) else UNUSABLE_RETRY_INTERVAL_S)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL_S if self.links else SEARCH_INTERVAL_S):
                    await self._link_closed.wait()

    async def refresh(self) -> None:
        """Ask the worker for its engines, and link to those that lack a link."""
        was_stuck = self.is_stuck
        listing = await self.spec.list_engines()
        is_refusing = listing is None or was_stuck or self.is_stuck
        if self._is_refusing != is_refusing:
            self._is_refusing = is_refusing
            self._owner.announce_change()
        if listing is None:
            return
        self._pid = listing.pid
        for endpoint in listing.endpoints:
            if endpoint not in self._links or not self._links[endpoint].is_open:
                link = await self._connect(endpoint, is_first=endpoint == listing.endpoints[0])
                links = {known: old for known, old in self._links.items() if old.is_open} | {endpoint: link}
                self._links = dict(sorted(links.items(), key=lambda item: item[1].info.dp_rank))
                self._owner.announce_change()

    def close(self, reason: str) -> None:
        self._is_terminating = True
        for link in self.links:
            link.close(reason)

    async def _connect(self, endpoint: str, *, is_first: bool) -> EngineLink:
        channel = self._owner.open_channel(endpoint)
        info = await greet(channel)
        host = urlsplit(endpoint if endpoint.startswith("tcp://") else self.spec.url).hostname
        port = self.spec.bootstrap_port if is_first else None
        link = EngineLink(channel, info, host, port, self._on_link_closed, self._on_news, self.spec.revision)
        try:
            await self._owner.prepare(link)
        except BaseException:
            link.close("it could not be put to use")
            raise
        logger.info("Worker %s is ready: %s rank %d", self.spec.url, info.role, info.dp_rank)
        if self.spec.expected_role not in (None, info.role):
            logger.warning(
                "Worker %s was given as %s, but runs as %s", self.spec.url, self.spec.expected_role, info.role
            )
        return link

    def _on_news(self, link: EngineLink, news: News) -> None:
        # The worker may hear of the step's end later than we do. If we did not wait for its word, it would be ready
        # here for a moment, and then refuse.
        self._is_refusing |= self.is_stuck
        self._owner.on_news(link, news)

    def _on_link_closed(self, reason: str) -> None:
        if self._links and self.takes_work and not any(link.info.is_draining for link in self._links.values()):
            logger.warning("Lost an engine of worker %s: %s", self.spec.url, reason)
        self._link_closed.set()
        self._owner.announce_change()

    def _describe(self, link: EngineLink) -> EngineRow:
        state: State = (
            "unreachable" if self.is_stuck or not link.is_open else "ready" if self.takes_work else "draining"
        )
        return EngineRow(
            id=link.info.engine_id,
            role=link.info.role,
            dp_rank=link.info.dp_rank,
            url=self.spec.url,
            pid=self._pid,
            state=state,
            running=link.load if link.is_open else 0,
            bootstrap_port=link.bootstrap[1] if link.bootstrap else None,
        )
