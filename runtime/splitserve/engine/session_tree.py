"""One session: a tree of turns. A turn holds only its own tokens, and says how many of its parent's go before them."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.protocol.calls import MAX_SESSION_TOKENS, AddTurns, History, MovedTurn, RefusedError
from splitserve.protocol.requests import MAX_PIXEL_BYTES, Picture, count_pixel_bytes, without_repeated_pixels

MAX_TURNS = 4096
TOKENS_PER_TURN = 128  # what a turn weighs besides its ids, and a picture besides its pixels
SOME_FRONTEND = b""  # runs a turn that began in another engine, which knew its frontends by other names


@dataclass(eq=False)
class Turn:
    turn_id: str
    rid: str
    parent_id: str | None
    num_history_tokens: int
    input_ids: "array[int]"
    pictures: list[Picture]
    frontend: bytes | None  # the one that is generating its answer; None once that has ended
    output_ids: "array[int]" = field(default_factory=lambda: array("I"))

    @property
    def size(self) -> int:
        return TOKENS_PER_TURN * (1 + len(self.pictures)) + len(self.input_ids) + len(self.output_ids)


class Usage(NamedTuple):
    num_tokens: int = 0
    num_pixel_bytes: int = 0

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "Usage":
        distinct = {picture.digest: picture for turn in turns for picture in turn.pictures}
        return cls(sum(turn.size for turn in turns), count_pixel_bytes(distinct.values()))

    def check_growth(self, before: "Usage", spare: "Usage") -> None:
        if any(new - old > max(room, 0) for new, old, room in zip(self, before, spare, strict=True)):
            raise RefusedError("the engine's sessions take all the memory that is set aside for them", 503)


class SessionTree:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}  # by turn id; a parent comes before its children
        self.usage = Usage()  # with the turns that may yet come back
        self._undo: tuple[list[Turn], list[Turn]] = [], []  # the newest turns, and the ended ones that they replaced

    @classmethod
    def of(cls, turns: Sequence[MovedTurn]) -> "SessionTree":
        tree, pixels = cls(), {each.digest: each.pixels for turn in turns for each in turn.pictures if each.pixels}
        for turn in turns:
            tree.turns[turn.turn_id] = Turn(
                turn.turn_id,
                turn.rid,
                turn.parent_id,
                turn.num_history_tokens,
                array("I", turn.input_ids),
                [replace(picture, pixels=pixels.get(picture.digest, b"")) for picture in turn.pictures],
                SOME_FRONTEND if turn.output_ids is None else None,
                array("I", turn.output_ids or ()),
            )
        tree.usage = Usage.of(tree._held())
        return tree

    def moved_turns(self) -> list[MovedTurn]:
        sent_digests: set[bytes] = set()
        return [
            MovedTurn(
                turn.turn_id,
                turn.rid,
                turn.input_ids.tolist(),
                without_repeated_pixels(turn.pictures, sent_digests),
                parent_id=turn.parent_id,
                num_history_tokens=turn.num_history_tokens,
                output_ids=turn.output_ids.tolist() if turn.frontend is None else None,
            )
            for turn in self.turns.values()
        ]

    def named(self, rid: str) -> Turn:
        for turn in reversed(self.turns.values()):
            if turn.rid == rid:
                return turn
        raise RefusedError(f"session_params.rid: the session has no request {rid!r}")

    def history(self, turn: Turn, *, with_output: bool) -> History:
        lineage = [turn]
        while (parent_id := lineage[-1].parent_id) is not None:
            lineage.append(self.turns[parent_id])
        token_ids = array("I")
        pictures: list[Picture] = []
        for ancestor in reversed(lineage):
            del token_ids[ancestor.num_history_tokens :]
            while pictures and pictures[-1].position >= len(token_ids):
                pictures.pop()
            token_ids += ancestor.input_ids
            pictures += ancestor.pictures
            if with_output or ancestor is not turn:
                token_ids += ancestor.output_ids
        return History(turn.turn_id, token_ids.tolist(), pictures)

    def add(self, call: AddTurns, frontend: bytes, spare: Usage) -> list[Turn]:
        """Returns the turns that were discarded. A refusal leaves the tree as it was."""
        if call.parent_id is not None and call.parent_id not in self.turns:
            raise RefusedError("session_params.rid: that request has just been replaced")
        discarded = self._descendants(call.parent_id) if call.replace else []
        new_turns = self._turns_of(call, frontend)
        kept = list(set(self.turns.values()).difference(discarded))
        rids = {turn.rid for turn in kept}
        for turn in new_turns:
            if turn.rid in rids:
                raise RefusedError(f"rid: the session has a request {turn.rid!r} already")
            rids.add(turn.rid)
        live = Usage.of(kept + new_turns)
        if len(rids) > MAX_TURNS or live.num_tokens > MAX_SESSION_TOKENS or live.num_pixel_bytes > MAX_PIXEL_BYTES:
            raise RefusedError(
                f"session_params.id: a session holds {MAX_TURNS} requests, {MAX_SESSION_TOKENS} tokens and "
                f"{MAX_PIXEL_BYTES} bytes of resized images; discard some with replace, or open another"
            )
        replaced = [turn for turn in discarded if turn.frontend is None]
        usage = Usage.of(kept + new_turns + replaced)
        usage.check_growth(self.usage, spare)
        self._remove(discarded)
        self._insert(new_turns)
        self._undo, self.usage = (new_turns, replaced), usage
        return discarded

    def finish(self, turn: Turn, output_ids: list[int]) -> None:
        turn.output_ids, turn.frontend = array("I", output_ids), None
        if turn in self._undo[0]:
            self._undo = [], []
        self.usage = Usage.of(self._held())

    def take_back(self, turns: list[Turn]) -> None:
        """Of failed turns. Only an engine can refuse a grammar, so what the newest have replaced comes back."""
        if not turns:
            return
        self._remove(turns)
        newest, replaced = self._undo
        if not any(turn.turn_id in self.turns for turn in newest):
            self._insert(replaced)
            self._undo = [], []
        self.usage = Usage.of(self._held())

    def _turns_of(self, call: AddTurns, frontend: bytes) -> list[Turn]:
        """Pictures of one content share their pixels, which a call has only once."""
        given = [picture for new in call.turns for picture in new.pictures if picture.pixels]
        held = [picture for turn in self._held() for picture in turn.pictures] if given else []
        pixels = {picture.digest: picture.pixels for picture in given + held}
        turns = []
        for new in call.turns:
            pictures = [replace(picture, pixels=pixels.get(picture.digest, b"")) for picture in new.pictures]
            history = call.parent_id, call.num_history_tokens
            turns.append(Turn(new.turn_id, new.rid, *history, array("I", new.input_ids), pictures, frontend))
        return turns

    def _held(self) -> list[Turn]:
        return [*self.turns.values(), *self._undo[1]]

    def _insert(self, turns: list[Turn]) -> None:
        self.turns |= {turn.turn_id: turn for turn in turns}

    def _remove(self, turns: Iterable[Turn]) -> None:
        """Their children must be among them. A turn that is running has none."""
        for turn in turns:
            del self.turns[turn.turn_id]

    def _descendants(self, turn_id: str | None) -> list[Turn]:
        family, descendants = {turn_id}, []
        for turn in self.turns.values():
            if turn.parent_id in family:
                family.add(turn.turn_id)
                descendants.append(turn)
        return descendants
