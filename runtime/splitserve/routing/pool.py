"""The workers that one frontend knows: its own under `serve`, a service's under `router`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import zmq

from splitserve.protocol.calls import EngineCall
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.messages import Notice
from splitserve.protocol.secret import ClusterSecret
from splitserve.protocol.status import EngineStatus
from splitserve.routing.answers import EngineAnswer
from splitserve.routing.channel import Channel
from splitserve.routing.link import EngineLink, News
from splitserve.routing.worker import EngineRow, Worker, WorkerSpec

logger = logging.getLogger(__name__)

MAX_SOCKETS = 16384  # a link takes three, and ZMQ's default allows 1,023

Result = TypeVar("Result")


class EnginePool:
    def __init__(self, secret: ClusterSecret, prepare: Callable[[EngineLink], Awaitable[None]]) -> None:
        self.workers: dict[str, Worker] = {}  # by URL
        self.ready_links: list[EngineLink] = []  # those that take new work
        self.draining_links: set[EngineLink] = set()  # those whose workers wait to be rid of their requests
        self._secret = secret
        self._prepare = prepare
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._supervisors: dict[str, asyncio.Task[None]] = {}
        self._listeners: list[Callable[[], None]] = []
        self._notice_listeners: list[Callable[[EngineLink, Notice], None]] = []

    @property
    def links(self) -> list[EngineLink]:
        """Every open link, those of draining workers included."""
        return [link for worker in self.workers.values() for link in worker.links]

    def add(self, spec: WorkerSpec) -> None:
        self._supervise(Worker(spec, self))

    async def add_now(self, spec: WorkerSpec) -> None:
        """Add a worker that has to be usable at once, and raise if it is not."""
        worker = Worker(spec, self)
        await worker.refresh()
        self._supervise(worker)

    def remove(self, url: str) -> None:
        self._supervisors.pop(url).cancel()
        self.workers.pop(url).close("its worker left the service")

    def describe(self) -> list[EngineRow]:
        return [row for worker in self.workers.values() for row in worker.describe()]

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever `ready_links`, or the weights behind one, may have changed."""
        self._listeners.append(listener)

    def subscribe_notices(self, listener: Callable[[EngineLink, Notice], None]) -> None:
        self._notice_listeners.append(listener)

    async def call_all(
        self, call: EngineCall[Result], links: Sequence[EngineLink] | None = None
    ) -> list[EngineAnswer[Result]]:
        """The answer of every engine, or of these, in the order of `GET /workers`. A failure is an answer too."""
        return await asyncio.gather(*(link.call(call) for link in (self.links if links is None else links)))

    async def close(self) -> None:
        supervisors = list(self._supervisors.values())
        for url in list(self.workers):
            self.remove(url)
        await asyncio.gather(*supervisors, return_exceptions=True)
        self._context.destroy(linger=0)

    def open_channel(self, endpoint: str) -> Channel:
        return Channel(self._context, endpoint, self._secret)

    async def prepare(self, link: EngineLink) -> None:
        await self._prepare(link)

    def announce_change(self) -> None:
        self.ready_links = [link for worker in self.workers.values() if worker.takes_work for link in worker.links]
        self.draining_links = {link for worker in self.workers.values() if worker.is_draining for link in worker.links}
        for listener in self._listeners:
            listener()

    def on_news(self, link: EngineLink, news: News) -> None:
        if isinstance(news, EngineInfo):
            self.announce_change()
        elif isinstance(news, EngineStatus):
            self.announce_change()
            if news.is_stuck and link not in self.ready_links:
                logger.warning("The engine of %s has not ended its step in %.0f s", link.name, news.stalled_s)
                link.fail_attempts("its engine is stuck in a step")
        else:
            for listener in self._notice_listeners:
                listener(link, news)

    def _supervise(self, worker: Worker) -> None:
        self.workers[worker.spec.url] = worker
        self._supervisors[worker.spec.url] = asyncio.create_task(worker.supervise())
        self.announce_change()
