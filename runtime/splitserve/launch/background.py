"""An event loop on a thread of its own, for callers that have none, or whose own must not be blocked."""

import asyncio
import concurrent.futures
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar
from weakref import WeakSet

Result = TypeVar("Result")

WIND_DOWN_TIMEOUT_S = 30.0


class BackgroundLoop:
    """A caller that is interrupted or cancelled cancels its work on the loop too."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._generators: WeakSet[AsyncGenerator[Any, None]] = WeakSet()
        self._thread = threading.Thread(target=self._loop.run_forever, name="splitserve-frontend", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._loop.is_closed()

    def submit(self, work: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
        if not self.is_running:
            work.close()
            raise RuntimeError("the engine has been shut down")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run_async(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await asyncio.wrap_future(self.submit(work))

    def iterate(self, items: AsyncGenerator[Result, None]) -> Iterator[Result]:
        try:
            while (item := self.run(self._next_or_none(items))) is not None:
                yield item
        except GeneratorExit:
            self._abandon(items)
            raise

    async def iterate_async(self, items: AsyncGenerator[Result, None]) -> AsyncIterator[Result]:
        try:
            while (item := await self.run_async(self._next_or_none(items))) is not None:
                yield item
        except GeneratorExit:
            self._abandon(items)
            raise

    def close(self) -> None:
        self.run(self._wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _abandon(self, items: AsyncGenerator[Any, None]) -> None:
        # It must not wait: the garbage collector may call this from any thread, the loop's own included.
        if self.is_running:
            self.submit(items.aclose())

    async def _next_or_none(self, items: AsyncGenerator[Result, None]) -> Result | None:
        self._generators.add(items)
        return await anext(items, None)

    async def _wind_down(self) -> None:
        # Callers on other threads must hear how their work ended.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=WIND_DOWN_TIMEOUT_S)
        # The loop's own `shutdown_asyncgens` would also close those that these use, and in any order.
        for generator in list(self._generators):
            await generator.aclose()
