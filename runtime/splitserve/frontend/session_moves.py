"""Carries sessions off engines that drain, as engine/session_moves.py describes. Every router helps."""

import asyncio
import logging

from splitserve.frontend.sessions import homes_by_likelihood
from splitserve.protocol import calls
from splitserve.routing.answers import EngineAnswer
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool
from splitserve.routing.trials import Trials

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5

Borrowed = asyncio.Future[EngineAnswer[calls.SessionCopy | None]]


class SessionMoves:
    def __init__(self, pool: EnginePool, trials: Trials) -> None:
        self._pool = pool
        self._trials = trials
        self._movers: dict[EngineLink, asyncio.Task[None]] = {}
        self._busy_homes: set[EngineLink] = set()
        pool.subscribe(self._on_pool_change)

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_homes)

    def _on_pool_change(self) -> None:
        for home in self._pool.draining_links.difference(self._movers):
            if self._heirs_of(home):
                # Sent before the answer to the drain's roll call, so that the worker knows that it has to wait.
                self._movers[home] = asyncio.create_task(self._empty(home, home.call(calls.BorrowSession())))
                self._busy_homes.add(home)

    async def _empty(self, home: EngineLink, borrowed: Borrowed) -> None:
        last_problem = None
        try:
            while (answer := await borrowed).problem is None:
                if answer.value is None:
                    self._busy_homes.discard(home)
                    await asyncio.sleep(POLL_INTERVAL_S)
                elif (problem := await self._move(home, answer.value)) not in (None, last_problem):
                    logger.warning("A session cannot leave %s, which drains: %s", home.name, problem)
                    last_problem = problem
                if not self._heirs_of(home):
                    return
                borrowed = home.call(calls.BorrowSession())
        finally:
            del self._movers[home]
            self._busy_homes.discard(home)

    async def _move(self, home: EngineLink, session: calls.SessionCopy) -> str | None:
        """Returns why no heir took it."""
        session_id, heirs = session.session_id, self._heirs_of(home)
        own_side = self._trials.narrow(heirs, wants_canary=self._trials.is_canary(home))
        problem: str | None = "no other engine has its model"
        for heir in sorted(homes_by_likelihood(session_id, heirs), key=lambda link: link not in own_side):
            if (problem := (await heir.call(calls.LodgeSession(session))).problem) is None:
                given_up = await home.call(calls.SettleSession(session_id, stays=False))
                is_gone = given_up.problem is None or not home.is_open
                return (await heir.call(calls.SettleSession(session_id, stays=is_gone))).problem
        await home.call(calls.SettleSession(session_id, stays=True))
        return problem

    def _heirs_of(self, home: EngineLink) -> list[EngineLink]:
        return [link for link in self._pool.ready_links if link.serves(home.info.model.model_fingerprint)]
