"""The sessions that live in this engine. They are ids and pixels, and never meet the scheduler or wait for a step."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Container, Iterable

from splitserve.engine.desk import Desk
from splitserve.engine.link import Link
from splitserve.engine.session_tree import SessionTree, Turn, Usage
from splitserve.options import SessionOptions
from splitserve.protocol import calls
from splitserve.protocol.calls import NOT_HERE, History, RefusedError
from splitserve.protocol.messages import StopTurn

MAX_USAGE = Usage(num_tokens=2**26, num_pixel_bytes=2**30)  # of all sessions; those ids take 256 MiB


class SessionStore:
    def __init__(self, options: SessionOptions, link: Link, desk: Desk) -> None:
        self._options = options
        self._link = link
        self._desk = desk
        self._trees: dict[str, SessionTree] = {}
        self._used_at: OrderedDict[str, float] = OrderedDict()  # the longest unused first
        self._frozen: dict[str, asyncio.Event] = {}  # set when it thaws
        self._turn_ended = asyncio.Event()
        desk.handle(calls.OpenSession, self._open)
        desk.handle(calls.AdoptSession, self._adopt)
        desk.handle(calls.FindSession, self._find)
        desk.handle(calls.CloseSession, self._close)
        desk.handle(calls.ReadHistory, self._read_history)
        desk.handle(calls.AddTurns, self._add_turns)
        desk.handle(calls.EndTurn, self._end_turn)

    @property
    def session_ids(self) -> Iterable[str]:
        return self._trees.keys()

    def freeze_one(self, skipped: Container[str]) -> calls.SessionCopy | None:
        """Of a session at rest. Whatever would change it waits for `thaw`."""
        self._expire()
        for session_id, tree in self._trees.items():
            if session_id not in skipped and session_id not in self._frozen:
                self._drop_orphans(tree)
                if tree.is_at_rest:
                    self._frozen[session_id] = asyncio.Event()
                    return calls.SessionCopy(session_id, tree.ended_turns())
        return None

    def thaw(self, session_id: str) -> None:
        self._frozen.pop(session_id).set()

    def forget(self, session_id: str) -> None:
        self._trees.pop(session_id, None)
        self._used_at.pop(session_id, None)

    async def until_a_turn_ends(self) -> None:
        self._turn_ended.clear()
        await self._turn_ended.wait()

    async def _open(self, call: calls.OpenSession, frontend: bytes) -> None:
        self._expire()
        if call.session_id in self._trees:
            raise RefusedError(f"session_id: {call.session_id!r} is open already")
        self._admit(call.session_id, SessionTree())

    async def _adopt(self, call: calls.AdoptSession, frontend: bytes) -> None:
        self._expire()
        if self._link.info.is_draining:
            raise RefusedError("its worker is shutting down too", 503)
        if call.session.session_id not in self._trees:  # else a router was lost before it could settle the move
            self._admit(call.session.session_id, SessionTree.of(call.session.turns))

    async def _find(self, call: calls.FindSession, frontend: bytes) -> None:
        self._tree(call.session_id)

    async def _close(self, call: calls.CloseSession, frontend: bytes) -> None:
        await self._thawed_tree(call.session_id)
        self.forget(call.session_id)

    async def _read_history(self, call: calls.ReadHistory, frontend: bytes) -> History:
        turn = self._tree(call.session_id).named(call.rid)
        if call.may_interrupt:
            await self._stop([turn])
        tree = self._tree(call.session_id)
        turn = tree.named(call.rid)
        if turn.frontend is not None:
            raise RefusedError(f"session_params.rid: {call.rid!r} has not finished; wait for it, or set replace")
        return tree.history(turn, with_output=call.with_output)

    async def _add_turns(self, call: calls.AddTurns, frontend: bytes) -> None:
        tree = await self._thawed_tree(call.session_id)
        await self._stop(tree.add(call, frontend, self._spare()))

    async def _end_turn(self, call: calls.EndTurn, frontend: bytes) -> None:
        tree = self._tree(call.session_id)
        turn = tree.turns.get(call.turn_id)
        if turn is None or turn.frontend is None:
            return
        if call.output_ids is None:
            tree.take_back([turn])
        else:
            tree.finish(turn, call.output_ids)
        self._turn_ended.set()

    async def _stop(self, turns: Iterable[Turn]) -> None:
        """A frontend sends a turn's `EndTurn` before it answers the roll call, so that has been handled by then."""
        await asyncio.gather(
            *(self._desk.tell([turn.frontend], StopTurn(turn.turn_id)) for turn in turns if turn.frontend is not None)
        )

    def _admit(self, session_id: str, tree: SessionTree) -> None:
        if len(self._trees) >= self._options.max_sessions:
            raise RefusedError(f"{len(self._trees)} sessions are open, which is --max-sessions; close some", 503)
        if tree.turns:
            tree.usage.check_growth(Usage(), self._spare())
        self._trees[session_id] = tree
        self._touch(session_id)

    def _spare(self) -> Usage:
        usages = [each.usage for each in self._trees.values()]
        return Usage(*(limit - sum(used) for limit, *used in zip(MAX_USAGE, *usages, strict=True)))

    async def _thawed_tree(self, session_id: str) -> SessionTree:
        while session_id in self._frozen:
            await self._frozen[session_id].wait()
        return self._tree(session_id)

    def _tree(self, session_id: str) -> SessionTree:
        self._expire()
        if session_id not in self._trees:
            raise RefusedError("no such session", NOT_HERE)
        self._touch(session_id)
        self._drop_orphans(self._trees[session_id])
        return self._trees[session_id]

    def _touch(self, session_id: str) -> None:
        self._used_at[session_id] = time.monotonic()
        self._used_at.move_to_end(session_id)

    def _drop_orphans(self, tree: SessionTree) -> None:
        """A lost frontend will never end its turns."""
        alive = {None, *self._link.live_frontends()}
        tree.take_back([turn for turn in tree.turns.values() if turn.frontend not in alive])

    def _expire(self) -> None:
        oldest_kept = time.monotonic() - self._options.session_timeout
        while self._used_at:
            session_id, used_at = next(iter(self._used_at.items()))
            if used_at >= oldest_kept:
                return
            tree = self._trees[session_id]
            self._drop_orphans(tree)
            if tree.is_at_rest:
                self.forget(session_id)
            else:
                self._touch(session_id)
