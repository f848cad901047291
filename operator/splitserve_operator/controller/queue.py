"""The services that need a look. kopf neither retries nor resyncs, so this is where both happen."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from splitserve_operator.controller.api import ApiError

logger = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.2
_LONGEST_RETRY_S = 60.0


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


# Returns the seconds after which to look again even if nothing changes, or None.
Handler = Callable[[Key], Awaitable[float | None]]


class WorkQueue:
    """Holds a key at most once, so it is bounded by the number of services, and gives it to one worker at a time."""

    def __init__(self, handle: Handler) -> None:
        self._handle = handle
        self._runnable: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._started_s: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._retry_s: dict[Key, float] = {}

    @property
    def longest_run_s(self) -> float:
        """How long the slowest of the workers has been at its key."""
        now_s = time.monotonic()
        return now_s - min(self._started_s.values(), default=now_s)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._started_s:
                self._runnable.put_nowait(key)

    async def work(self) -> None:
        while True:
            key = await self._runnable.get()
            self._wanted.remove(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._started_s[key] = time.monotonic()
            delay_s = await self._attempt(key)
            del self._started_s[key]
            if key in self._wanted:
                self._runnable.put_nowait(key)
            elif delay_s is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay_s, self.add, key)

    async def _attempt(self, key: Key) -> float | None:
        retry_s = self._retry_s.pop(key, _FIRST_RETRY_S)
        try:
            return await self._handle(key)
        except Exception as error:  # one broken service must not stop the others
            logger.warning("%s: %s; retrying in %.1f s", key, error, retry_s, exc_info=not isinstance(error, ApiError))
            self._retry_s[key] = min(2 * retry_s, _LONGEST_RETRY_S)
            return retry_s
