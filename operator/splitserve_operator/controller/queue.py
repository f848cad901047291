"""The services that need a look. kopf neither retries nor resyncs, so this is where both happen."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import NamedTuple

from splitserve_operator.controller.api import ApiError
from splitserve_operator.controller.metrics import RECONCILE_ERRORS, RECONCILE_SECONDS

logger = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.2
_LONGEST_RETRY_S = 20.0
_HEAD_START_S = 20.0


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Cause(IntEnum):
    """Why a service needs a look. Of two causes, the greater stands."""

    TIME = 0  # or a router's report; no object has changed
    DOUBT = 1  # an object may have changed unseen
    CHANGE = 2
    EDIT = 3  # somebody is waiting


# Returns the seconds after which to look again even if nothing changes, or None.
Handler = Callable[[Key, Cause], Awaitable[float | None]]


class WorkQueue:
    """Holds a key at most once, so it is bounded by the number of services, and gives it to one worker at a time."""

    def __init__(self, handle: Handler) -> None:
        self._handle = handle
        self._wanted: dict[Key, Cause] = {}
        self._due_s: dict[Key, float] = {}
        self._has_work = asyncio.Event()
        self._started_s: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._retry_s: dict[Key, float] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    @property
    def longest_run_s(self) -> float:
        """How long the slowest of the workers has been at its key."""
        now_s = time.monotonic()
        return now_s - min(self._started_s.values(), default=now_s)

    def add(self, key: Key, cause: Cause) -> None:
        """A greater cause gets a head start and not the right of way, so that no key waits for ever."""
        if key in self._retry_s and key in self._timers and cause < Cause.EDIT:
            return  # it is backing off, and its next look will see this too
        self._wanted[key] = max(cause, self._wanted.get(key, cause))
        self._due_s[key] = min(time.monotonic() - _HEAD_START_S * cause, self._due_s.get(key, math.inf))
        self._has_work.set()

    async def work(self) -> None:
        while True:
            while (key := self._most_due()) is None:
                self._has_work.clear()
                await self._has_work.wait()
            del self._due_s[key]
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._started_s[key] = time.monotonic()
            delay_s, cause = await self._attempt(key, self._wanted.pop(key))
            del self._started_s[key]
            if key in self._retry_s and self._wanted.get(key, Cause.EDIT) < Cause.EDIT:
                del self._wanted[key], self._due_s[key]
            if key in self._wanted:
                self.add(key, cause)
            elif delay_s is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay_s, self._wake, key, cause)

    def _most_due(self) -> Key | None:
        """Of the keys that no worker is at."""
        return min(self._wanted.keys() - self._started_s.keys(), key=self._due_s.__getitem__, default=None)

    def _wake(self, key: Key, cause: Cause) -> None:
        del self._timers[key]
        self.add(key, cause)

    async def _attempt(self, key: Key, cause: Cause) -> tuple[float | None, Cause]:
        """When and why to look again."""
        retry_s = self._retry_s.pop(key, _FIRST_RETRY_S)
        try:
            with RECONCILE_SECONDS.time():
                return await self._handle(key, cause), Cause.TIME
        except Exception as error:  # one broken service must not stop the others
            RECONCILE_ERRORS.inc()
            asked_s = error.retry_after_s if isinstance(error, ApiError) else 0
            retry_s = min(max(retry_s, asked_s), _LONGEST_RETRY_S)
            logger.warning("%s: %s; retrying in %.1f s", key, error, retry_s, exc_info=not isinstance(error, ApiError))
            self._retry_s[key] = 2 * retry_s
            return retry_s, Cause.DOUBT
