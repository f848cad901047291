"""What a parser makes of an answer."""

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    """A `call` holds a tool's name. The `arguments` after it join to that call's JSON."""

    kind: Kind
    text: str


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """With neighbours of one kind joined."""
    result: list[Piece] = []
    for kind, run in itertools.groupby(pieces, key=lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        result += [Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return result


class Prose:
    """Writes reasoning or text. It holds whitespace back, because what only sets markup apart belongs to neither."""

    def __init__(self, kind: Kind, pieces: list[Piece]) -> None:
        self._kind = kind
        self._pieces = pieces
        self._whitespace: list[str] = []
        self._has_words = False
        self._is_next_to_markup = False

    def write(self, text: str) -> None:
        if words := text.rstrip():
            shown = "".join(self._whitespace) + words
            is_opening = self._is_next_to_markup and not self._has_words
            self._pieces.append(Piece(self._kind, shown.lstrip() if is_opening else shown))
            self._whitespace.clear()
            self._has_words, self._is_next_to_markup = True, False
        self._whitespace.append(text[len(words) :])

    def note_markup(self) -> None:
        self._is_next_to_markup = True

    def close(self) -> None:
        if not self._is_next_to_markup and (whitespace := "".join(self._whitespace)):
            self._pieces.append(Piece(self._kind, whitespace))
