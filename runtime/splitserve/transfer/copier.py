"""Copies pages out of and into the pool in bounded batches, on threads that may block."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitserve.cache.groups import CacheGroup
from splitserve.transfer.frames import MAX_BATCH_BYTES
from splitserve.transfer.memory import PageMemory

NUM_THREADS = 4  # two may be waiting for a frozen peer's window

Result = TypeVar("Result")


class PageCopier:
    def __init__(self, memory: PageMemory, groups: Sequence[CacheGroup], page_size: int) -> None:
        self.groups = groups
        self.page_size = page_size
        self.memory = memory
        self._threads = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="page-copier")

    def first_pages(self, num_tokens: int, num_held_pages: int) -> list[int]:
        """Per group, where the handoff of that many tokens begins."""
        return [max(group.first_page_needed(num_tokens, self.page_size), num_held_pages) for group in self.groups]

    def max_batch_pages(self, group: int) -> int:
        return max(MAX_BATCH_BYTES // self.groups[group].page_bytes, 1)

    async def run(self, copy: Callable[[], Result]) -> Result:
        """A thread cannot be stopped. So a cancelled transfer waits for it, and only then gives its pages back."""
        future = asyncio.get_running_loop().run_in_executor(self._threads, copy)
        cancellation = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is not None:
            raise cancellation
        return future.result()
