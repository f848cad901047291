"""Reads text that arrives in chunks as if it were all there.

A parser is a generator, written as plain top-down code. Each read yields until the text decides it, so no result can
depend on where a chunk ended. Nothing is read twice, so the time is linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Sink = Callable[[str], object]

_WHITESPACE = re.compile(r"\s*")
_STRING_BODY = re.compile(r'[^"\\]*')
_JSON_SCALAR = re.compile(r"[\w.+-]*")


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_complete = False
        self._recording: list[str] | None = None

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._is_complete = is_last

    def start_recording(self) -> None:
        self._recording = []

    def stop_recording(self) -> str:
        """All that was consumed since `start_recording`."""
        text, self._recording = "".join(self._recording or ()), None
        return text

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self._position == len(self._text) and not self._is_complete:
            yield
        return self._text[self._position : self._position + 1]

    def looking_at(self, *literals: str) -> Reading[str]:
        """The longest of `literals` that comes next; empty if none does."""
        found = ""
        for literal in literals:
            while self._may_grow_into(literal):
                yield
            if len(literal) > len(found) and self._text.startswith(literal, self._position):
                found = literal
        return found

    def accept(self, *literals: str) -> Reading[str]:
        """As `looking_at`, and consumes it."""
        return self._take(len((yield from self.looking_at(*literals))))

    def token(self, *literals: str) -> Reading[str]:
        """As `accept`, after any whitespace."""
        yield from self.whitespace()
        return (yield from self.accept(*literals))

    def whitespace(self, sink: Sink = discard) -> Reading[None]:
        return self.span(_WHITESPACE, sink)

    def span(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Consume a run of `characters`, a pattern like `[a-z]*`."""
        while True:
            match = characters.match(self._text, self._position)
            if match and match[0]:
                sink(self._take(len(match[0])))
            if self._position < len(self._text) or self._is_complete:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to the first of `markers`, which is returned and not consumed; empty at the end."""
        plain = _all_but(frozenset(marker[0] for marker in markers))
        while True:
            yield from self.span(plain, sink)
            if (marker := (yield from self.looking_at(*markers))) or not (yield from self.peek()):
                return marker
            sink(self._take(1))

    def json_value(self, markers: tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Pass on one value, judged by its brackets and quotes alone. False if the end or a marker cuts it short."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.span(_JSON_SCALAR, sink)
            return bool((yield from self.peek()))
        stops, depth = ('"', "{", "}", "[", "]", *markers), 0
        while (stop := (yield from self.until(stops, sink))) and stop not in markers:
            sink(self._take(1))
            if stop != '"':
                depth += 1 if stop in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                return False
            if depth == 0:
                return True
        return False

    def _rest_of_string(self, sink: Sink) -> Reading[bool]:
        while True:
            yield from self.span(_STRING_BODY, sink)
            sink(char := self._take(1))
            if char != "\\":
                return char == '"'
            yield from self.peek()
            sink(self._take(1))

    def _may_grow_into(self, literal: str) -> bool:
        is_short = len(self._text) - self._position < len(literal)
        return is_short and not self._is_complete and literal.startswith(self._text[self._position :])

    def _take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += len(text)
        if self._recording is not None:
            self._recording.append(text)
        return text


@functools.cache
def _all_but(characters: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join(characters))}]*" if characters else "(?s:.*)")
