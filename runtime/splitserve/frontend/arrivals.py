"""Calls that have not started yet: they wait for a worker, a session or the tokenizer. An abort reaches these too."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from splitserve.frontend.query import Query

Result = TypeVar("Result")


def is_meant(rid: str, target: str | None) -> bool:
    """An id stands for the batch or the samples that are named after it, and None for every request."""
    return target is None or rid == target or rid.startswith(f"{target}_")


class Arrival:
    def __init__(self, queries: Sequence[Query]) -> None:
        self.aborted_ids: set[str | None] = set()  # to be applied once the call has started
        self._rids = [query.rid for query in queries]
        self._waiting: asyncio.Timeout | None = None

    def abort(self, target: str | None) -> None:
        if any(is_meant(rid, target) or is_meant(target or "", rid) for rid in self._rids):
            self.aborted_ids.add(target)
            self._rids = [rid for rid in self._rids if not is_meant(rid, target)]
            if not self._rids and self._waiting is not None:
                self._waiting.reschedule(0)

    async def unless_aborted(self, work: Awaitable[Result]) -> Result | None:
        """Cancels `work` when nothing is left of the call."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await work
        except TimeoutError:
            if self._rids:
                raise
            return None
        finally:
            self._waiting = None
