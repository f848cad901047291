"""How sessions leave an engine that drains. A router borrows each, has another engine adopt it, and says so."""

import asyncio
import contextlib
import math
import time

from splitserve.engine.desk import Desk
from splitserve.engine.sessions import SessionStore
from splitserve.protocol import calls

LENDING_WAIT_S = 1.0
PATIENCE_S = 3.0  # for a router's next call. One that has no engine to offer makes none
LEASE_S = 30.0


class SessionMoves:
    def __init__(self, store: SessionStore, desk: Desk) -> None:
        self._store = store
        self._leases: dict[str, asyncio.TimerHandle] = {}
        self._unwanted: set[str] = set()
        self._asked_at = -math.inf
        desk.handle(calls.BorrowSession, self._lend)
        desk.handle(calls.SettleSession, self._settle)
        desk.handle(calls.AreSessionsLeaving, self._are_leaving)

    async def _lend(self, call: calls.BorrowSession, frontend: bytes) -> calls.SessionCopy | None:
        self._asked_at = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LENDING_WAIT_S):
                # It waits here, since a busy session may be at rest for only a moment between two turns.
                while (copy := self._store.freeze_one(self._unwanted)) is None:
                    await self._store.until_a_turn_ends()
                lease = asyncio.get_running_loop().call_later(LEASE_S, self._end_lease, copy.session_id)
                self._leases[copy.session_id] = lease
                return copy
        return None

    async def _settle(self, call: calls.SettleSession, frontend: bytes) -> None:
        if call.was_adopted:
            self._store.forget(call.session_id)
        else:
            self._unwanted.add(call.session_id)
        self._end_lease(call.session_id)

    async def _are_leaving(self, call: calls.AreSessionsLeaving, frontend: bytes) -> bool:
        has_taker = bool(self._leases) or time.monotonic() - self._asked_at < PATIENCE_S
        return has_taker and not self._unwanted.issuperset(self._store.session_ids)

    def _end_lease(self, session_id: str) -> None:
        self._asked_at = time.monotonic()
        if lease := self._leases.pop(session_id, None):
            lease.cancel()
            self._store.thaw(session_id)
