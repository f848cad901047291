"""One session: a tree of turns. A turn holds only its own tokens, and says how many of its parent's go before them."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from splitserve.protocol.calls import MAX_SESSION_TOKENS, AddTurns, History, RefusedError
from splitserve.protocol.requests import MAX_PIXEL_BYTES, Picture, count_pixel_bytes

MAX_TURNS = 4096
TOKENS_PER_TURN = 128  # what a turn weighs besides its ids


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
        return TOKENS_PER_TURN + len(self.input_ids) + len(self.output_ids)


class SessionTree:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}  # by turn id; a parent comes before its children
        self.size = 0
        self.num_pixel_bytes = 0
        self._undo: tuple[list[Turn], list[Turn]] = [], []  # the newest turns, and the ended ones that they replaced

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

    def add(self, call: AddTurns, frontend: bytes, spare_tokens: int, spare_pixel_bytes: int) -> list[Turn]:
        """Returns the turns that were discarded. A refusal leaves the tree as it was."""
        if call.parent_id is not None and call.parent_id not in self.turns:
            raise RefusedError("session_params.rid: that request has just been replaced")
        discarded = self._descendants(call.parent_id) if call.replace else []
        origin = call.parent_id, call.num_history_tokens
        new_turns = [
            Turn(new.turn_id, new.rid, *origin, array("I", new.input_ids), new.pictures, frontend) for new in call.turns
        ]
        rids = {turn.rid for turn in self.turns.values()} - {turn.rid for turn in discarded}
        for turn in new_turns:
            if turn.rid in rids:
                raise RefusedError(f"rid: the session has a request {turn.rid!r} already")
            rids.add(turn.rid)
        growth = _size_of(new_turns) - _size_of(discarded)
        pixel_growth = _pixel_bytes_of(new_turns) - _pixel_bytes_of(discarded)
        is_too_large = self.size + growth > MAX_SESSION_TOKENS or self.num_pixel_bytes + pixel_growth > MAX_PIXEL_BYTES
        if len(rids) > MAX_TURNS or is_too_large:
            raise RefusedError(
                f"session_params.id: a session holds {MAX_TURNS} requests, {MAX_SESSION_TOKENS} tokens and "
                f"{MAX_PIXEL_BYTES} bytes of resized images; discard some with replace, or open another"
            )
        if growth > spare_tokens or pixel_growth > spare_pixel_bytes:
            raise RefusedError("the engine's sessions take all the memory that is set aside for them", 503)
        self._remove(discarded)
        self._insert(new_turns)
        self._undo = new_turns, [turn for turn in discarded if turn.frontend is None]
        return discarded

    def finish(self, turn: Turn, output_ids: list[int]) -> None:
        turn.output_ids, turn.frontend = array("I", output_ids), None
        self.size += len(output_ids)
        if turn in self._undo[0]:
            self._undo = [], []

    def take_back(self, turns: list[Turn]) -> None:
        """Of failed turns. Only an engine can refuse a grammar, so what the newest have replaced comes back."""
        self._remove(turns)
        newest, replaced = self._undo
        if not any(turn.turn_id in self.turns for turn in newest):
            self._insert(replaced)
            self._undo = [], []

    def _insert(self, turns: list[Turn]) -> None:
        self.turns |= {turn.turn_id: turn for turn in turns}
        self.size += _size_of(turns)
        self.num_pixel_bytes += _pixel_bytes_of(turns)

    def _remove(self, turns: Iterable[Turn]) -> None:
        """Their children must be among them. A turn that is running has none."""
        for turn in turns:
            self.size -= self.turns.pop(turn.turn_id).size
            self.num_pixel_bytes -= count_pixel_bytes(turn.pictures)

    def _descendants(self, turn_id: str | None) -> list[Turn]:
        family, descendants = {turn_id}, []
        for turn in self.turns.values():
            if turn.parent_id in family:
                family.add(turn.turn_id)
                descendants.append(turn)
        return descendants


def _size_of(turns: Iterable[Turn]) -> int:
    return sum(turn.size for turn in turns)


def _pixel_bytes_of(turns: Iterable[Turn]) -> int:
    return sum(count_pixel_bytes(turn.pictures) for turn in turns)
