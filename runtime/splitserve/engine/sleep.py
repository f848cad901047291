"""Releases and resumes an engine's memory. While any is released the engine *sleeps*, which to requests is a pause."""

import asyncio
import logging
from collections.abc import Collection
from typing import Protocol

from splitserve.engine.desk import Desk, as_refusal
from splitserve.engine.loop import EngineLoop
from splitserve.protocol.calls import MemoryTag, RefusedError, ReleaseMemory, ResumeMemory

logger = logging.getLogger(__name__)


class Saver(Protocol):
    """A change that raises `StartupError` has changed nothing."""

    @property
    def released(self) -> frozenset[MemoryTag]: ...

    def release(self, tags: Collection[MemoryTag]) -> None: ...

    def resume(self, tags: Collection[MemoryTag]) -> None: ...


class Sleep:
    def __init__(self, saver: Saver | None, loop: EngineLoop, desk: Desk) -> None:
        self._saver = saver
        self._loop = loop
        self._scheduler = loop.scheduler
        self._desk = desk
        self._changing = asyncio.Lock()
        desk.handle(ReleaseMemory, self._change)
        desk.handle(ResumeMemory, self._change)

    async def _change(self, call: ReleaseMemory | ResumeMemory, frontend: bytes) -> None:
        if (saver := self._saver) is None:
            raise RefusedError("this worker cannot release its memory; start it with --enable-memory-saver")
        attempt = self._try_release if isinstance(call, ReleaseMemory) else self._resume
        async with self._changing:
            try:
                await self._desk.until(lambda: attempt(saver, call.tags))
            finally:
                await self._desk.on_loop(lambda: self._conclude(saver.released))
        await self._desk.roll_call(self._loop.link.live_frontends())

    def _try_release(self, saver: Saver, tags: Collection[MemoryTag]) -> bool:
        scheduler = self._scheduler
        scheduler.pauses.add("sleep")
        self._loop.settle()
        scheduler.retract(lambda request: True)
        if scheduler.has_seated or scheduler.tiers.is_copying:
            return False
        with as_refusal():
            saver.release(tags)
        if "kv_cache" in tags:
            scheduler.cache.flush()  # what the tiers have of it stays true
        return True

    def _resume(self, saver: Saver, tags: Collection[MemoryTag]) -> bool:
        with as_refusal():
            saver.resume(tags)
        return True

    def _conclude(self, released: Collection[MemoryTag]) -> None:
        if not released:
            self._scheduler.pauses.discard("sleep")
        if (names := tuple(sorted(released))) != self._loop.link.info.released_memory:
            self._loop.link.publish(released_memory=names)
            logger.info("Released memory: %s", " and ".join(names) or "none")
