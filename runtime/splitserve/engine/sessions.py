"""The sessions that live in this engine. They are ids and pixels, and never meet the scheduler or wait for a step."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from splitserve.engine.desk import Desk
from splitserve.engine.link import Link
from splitserve.engine.session_tree import SOME_FRONTEND, SessionTree, Turn, Usage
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
        desk.handle(calls.OpenSession, self._open)
        desk.handle(calls.FindSession, self._find)
        desk.handle(calls.CloseSession, self._close)
        desk.handle(calls.ReadHistory, self._read_history)
        desk.handle(calls.AddTurns, self._add_turns)
        desk.handle(calls.EndTurn, self._end_turn)

    def open_trees(self) -> Mapping[str, SessionTree]:
        self._expire()
        return self._trees

    def admit(self, session_id: str, tree: SessionTree) -> None:
        if session_id in self.open_trees():
            raise RefusedError(f"session_id: {session_id!r} is open already")
        if len(self._trees) >= self._options.max_sessions:
            raise RefusedError(f"{len(self._trees)} sessions are open, which is --max-sessions; close some", 503)
        if tree.turns:
            tree.usage.check_growth(Usage(), self._spare())
        self._trees[session_id] = tree
        self._touch(session_id)

    def forget(self, session_id: str) -> None:
        self._trees.pop(session_id, None)
        self._used_at.pop(session_id, None)

    def freeze(self, session_id: str) -> None:
        """Its calls wait for `thaw`, and then go on in the order in which they came."""
        self._drop_orphans(self._trees[session_id])
        self._frozen[session_id] = asyncio.Event()

    def thaw(self, session_id: str) -> None:
        self._frozen.pop(session_id).set()

    async def _open(self, call: calls.OpenSession, frontend: bytes) -> None:
        self.admit(call.session_id, SessionTree())

    async def _find(self, call: calls.FindSession, frontend: bytes) -> None:
        await self._tree(call.session_id)

    async def _close(self, call: calls.CloseSession, frontend: bytes) -> None:
        await self._tree(call.session_id)
        self.forget(call.session_id)

    async def _read_history(self, call: calls.ReadHistory, frontend: bytes) -> History:
        turn = (await self._tree(call.session_id)).named(call.rid)
        if call.may_interrupt:
            await self._stop([turn])
        tree = await self._tree(call.session_id)
        turn = tree.named(call.rid)
        if turn.frontend is not None:
            raise RefusedError(f"session_params.rid: {call.rid!r} has not finished; wait for it, or set replace")
        return tree.history(turn, with_output=call.with_output)

    async def _add_turns(self, call: calls.AddTurns, frontend: bytes) -> None:
        tree = await self._tree(call.session_id)
        await self._stop(tree.add(call, frontend, self._spare()))

    async def _end_turn(self, call: calls.EndTurn, frontend: bytes) -> None:
        tree = await self._tree(call.session_id)
        turn = tree.turns.get(call.turn_id)
        if turn is None or turn.frontend is None:
            return
        if call.output_ids is None:
            tree.take_back([turn])
        else:
            tree.finish(turn, call.output_ids)

    async def _stop(self, turns: Iterable[Turn]) -> None:
        """A frontend sends a turn's `EndTurn` before it answers the roll call, so that has been handled by then."""
        await asyncio.gather(*(self._desk.tell(self._runners_of(turn), StopTurn(turn.turn_id)) for turn in turns))

    def _runners_of(self, turn: Turn) -> list[bytes]:
        if turn.frontend is None:
            return []
        return self._link.live_frontends() if turn.frontend == SOME_FRONTEND else [turn.frontend]

    def _spare(self) -> Usage:
        usages = [each.usage for each in self._trees.values()]
        return Usage(*(limit - sum(used) for limit, *used in zip(MAX_USAGE, *usages, strict=True)))

    async def _tree(self, session_id: str) -> SessionTree:
        while session_id in self._frozen:
            await self._frozen[session_id].wait()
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
        alive = {None, SOME_FRONTEND, *self._link.live_frontends()}
        tree.take_back([turn for turn in tree.turns.values() if turn.frontend not in alive])

    def _expire(self) -> None:
        oldest_kept = time.monotonic() - self._options.session_timeout
        while self._used_at:
            session_id, used_at = next(iter(self._used_at.items()))
            if used_at >= oldest_kept:
                return
            tree = self._trees[session_id]
            self._drop_orphans(tree)
            if all(turn.frontend in (None, SOME_FRONTEND) for turn in tree.turns.values()):
                self.forget(session_id)
            else:
                self._touch(session_id)
