"""How a session goes from an engine that drains to another one. A router carries it, in four calls.

It borrows the session from its home, lodges it with an heir, has the home give it up, and has the heir keep it.
In between, calls for the session wait on both sides. If the router is lost, the home keeps it and the heir does not.
"""

import asyncio
import math
import time
from typing import NamedTuple

from splitserve.engine.desk import Desk
from splitserve.engine.link import Link
from splitserve.engine.session_tree import SessionTree
from splitserve.engine.sessions import SessionStore
from splitserve.protocol import calls
from splitserve.protocol.calls import MAX_SESSION_TOKENS, RefusedError

PATIENCE_S = 3.0  # for a router's next call. One that knows no heir makes none
RETRY_INTERVAL_S = 2.0
LEASE_S, LEASE_CHECK_INTERVAL_S = 30.0, 0.5
# Answers can take a session past its limit. With more than this, and all its images, it would not fit a frame.
MAX_MOVED_TOKENS = MAX_SESSION_TOKENS * 5 // 4


class Lease(NamedTuple):
    frontend: bytes
    is_arriving: bool
    watch: asyncio.Task[None]


class SessionMoves:
    def __init__(self, store: SessionStore, link: Link, desk: Desk) -> None:
        self._store = store
        self._link = link
        self._leases: dict[str, Lease] = {}
        self._retry_at: dict[str, float] = {}  # of those that no heir has wanted, and that do not hold up the drain
        self._asked_at = -math.inf
        desk.handle(calls.BorrowSession, self._lend)
        desk.handle(calls.LodgeSession, self._lodge)
        desk.handle(calls.SettleSession, self._settle)
        desk.handle(calls.CountSessions, self._count)

    async def _lend(self, call: calls.BorrowSession, frontend: bytes) -> calls.SessionCopy | None:
        self._asked_at = now = time.monotonic()
        for session_id, tree in self._store.open_trees().items():
            if tree.usage.num_tokens > MAX_MOVED_TOKENS:
                self._retry_at[session_id] = math.inf
            if session_id not in self._leases and self._retry_at.get(session_id, now) <= now:
                self._begin(session_id, frontend, is_arriving=False)
                return calls.SessionCopy(session_id, tree.moved_turns())
        return None

    async def _lodge(self, call: calls.LodgeSession, frontend: bytes) -> None:
        session_id = call.session.session_id
        if self._link.info.is_draining:
            raise RefusedError("its worker is shutting down too", 503)
        if session_id in self._leases:  # of a move that was given up
            self._end(session_id, stays=False)
        self._store.admit(session_id, SessionTree.of(call.session.turns))
        self._begin(session_id, frontend, is_arriving=True)

    async def _settle(self, call: calls.SettleSession, frontend: bytes) -> None:
        lease = self._leases.get(call.session_id)
        if lease is None or lease.frontend != frontend:
            raise RefusedError("the move has taken too long")
        if call.stays and not lease.is_arriving:
            self._retry_at[call.session_id] = time.monotonic() + RETRY_INTERVAL_S
        self._end(call.session_id, stays=call.stays)

    async def _count(self, call: calls.CountSessions, frontend: bytes) -> calls.SessionCounts:
        session_ids = self._store.open_trees().keys()
        has_taker = bool(self._leases) or time.monotonic() - self._asked_at < PATIENCE_S
        return calls.SessionCounts(len(session_ids), len(session_ids - self._retry_at.keys()) if has_taker else 0)

    def _begin(self, session_id: str, frontend: bytes, *, is_arriving: bool) -> None:
        self._store.freeze(session_id)
        self._leases[session_id] = Lease(frontend, is_arriving, asyncio.create_task(self._watch(session_id)))

    async def _watch(self, session_id: str) -> None:
        lease = self._leases[session_id]
        for _ in range(round(LEASE_S / LEASE_CHECK_INTERVAL_S)):
            await asyncio.sleep(LEASE_CHECK_INTERVAL_S)
            if lease.frontend not in self._link.live_frontends():
                break
        self._end(session_id, stays=not lease.is_arriving)

    def _end(self, session_id: str, *, stays: bool) -> None:
        self._asked_at = time.monotonic()
        self._leases.pop(session_id).watch.cancel()
        if not stays:
            self._store.forget(session_id)
        self._store.thaw(session_id)
