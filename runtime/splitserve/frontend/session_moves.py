"""Takes sessions off engines that drain. Every router helps, and an engine lends a session to one of them at a time."""

import asyncio
import logging

from splitserve.frontend.sessions import homes_by_likelihood
from splitserve.protocol import calls
from splitserve.routing.answers import EngineAnswer
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool
from splitserve.routing.trials import Trials

logger = logging.getLogger(__name__)

Borrowed = asyncio.Future[EngineAnswer[calls.SessionCopy | None]]


class SessionMoves:
    def __init__(self, pool: EnginePool, trials: Trials) -> None:
        self._pool = pool
        self._trials = trials
        self._movers: dict[EngineLink, asyncio.Task[None]] = {}
        pool.subscribe(self._on_pool_change)

    def _on_pool_change(self) -> None:
        for home in self._pool.draining_links.difference(self._movers):
            if self._heirs_of(home):
                # Sent before the answer to the drain's roll call, so that the worker knows that it has to wait.
                self._movers[home] = asyncio.create_task(self._empty(home, home.call(calls.BorrowSession())))

    async def _empty(self, home: EngineLink, borrowed: Borrowed) -> None:
        try:
            while (answer := await borrowed).problem is None:
                if answer.value is not None:
                    was_adopted = await self._find_heir(home, answer.value)
                    home.call(calls.SettleSession(answer.value.session_id, was_adopted))
                if not self._heirs_of(home):
                    return
                borrowed = home.call(calls.BorrowSession())
        finally:
            del self._movers[home]

    async def _find_heir(self, home: EngineLink, session: calls.SessionCopy) -> bool:
        problem: str | None = "no other engine has its model"
        for heir in homes_by_likelihood(session.session_id, self._heirs_of(home)):
            if (problem := (await heir.call(calls.AdoptSession(session))).problem) is None:
                return True
        logger.warning("The session %r ends with %s, which drains: %s", session.session_id, home.name, problem)
        return False

    def _heirs_of(self, home: EngineLink) -> list[EngineLink]:
        links = [link for link in self._pool.ready_links if link.serves(home.info.model.model_fingerprint)]
        return self._trials.narrow(links, wants_canary=self._trials.is_canary(home))
