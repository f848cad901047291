"""Calls that have not started yet: they wait for a worker, a session or the tokenizer. An abort reaches these too."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from splitserve.frontend.query import Query

Result = TypeVar("Result")


class Arrival:
    def __init__(self, queries: Sequence[Query]) -> None:
        self.aborted_ids: set[str | None] = set()  # to be applied once the call has started
        self._queries = queries  # that are left
        self._waiting: asyncio.Timeout | None = None

    def abort(self, target: str | None) -> None:
        if any(query.is_meant_by(target) or target in query.answer_ids for query in self._queries):
            self.aborted_ids.add(target)
            self._queries = [query for query in self._queries if not query.is_meant_by(target)]
            if not self._queries and self._waiting is not None:
                self._waiting.reschedule(0)

    async def unless_aborted(self, work: Awaitable[Result]) -> Result | None:
        """Cancels `work` when nothing is left of the call."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await work
        except TimeoutError:
            if self._queries:
                raise
            return None
        finally:
            self._waiting = None
