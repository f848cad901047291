"""Finds stops in text that arrives in pieces, and keeps the beginnings of stop strings from the client."""

from collections.abc import Sequence
from typing import Any

import re2

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import check_text

# RE2 never backtracks, so a search costs at most the product of these two.
REGEX_WINDOW_CHARS = 256
MAX_REGEX_INSTRUCTIONS = 2048

_REGEX_OPTIONS = re2.Options()
_REGEX_OPTIONS.max_mem = 2**19
_REGEX_OPTIONS.log_errors = False
_REGEX_OPTIONS.never_capture = True


def compile_stop_regex(field: str, pattern: str) -> Any:
    """RE2 keeps the patterns that it has compiled last."""
    check_text(field, pattern)
    try:
        regex = re2.compile(pattern, _REGEX_OPTIONS)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise BadRequestError(field, f"{cause}; the syntax is RE2's, with no lookaround or backreference") from None
    if regex.programsize > MAX_REGEX_INSTRUCTIONS:
        raise BadRequestError(
            field, f"compiles to {regex.programsize} instructions, and may have {MAX_REGEX_INSTRUCTIONS}; repeat less"
        )
    if regex.search(""):
        raise BadRequestError(field, f"{pattern!r} matches an empty text, so it would stop every answer at once")
    return regex


class StopMatcher:
    """The stop that is complete first wins, and the longest of those, so the size of the pieces never matters.

    What a regex matches stays in the text, so nothing is held back for one.
    """

    def __init__(self, stops: Sequence[str], regexes: Sequence[str] = (), *, keep_stop: bool) -> None:
        self.matched: str | None = None  # the string, or the regex's pattern
        self._stops = stops
        self._regexes = [compile_stop_regex("stop_regex", pattern) for pattern in regexes]
        self._keep_stop = keep_stop
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""
        self._window = ""  # the end of all that was fed

    def feed(self, piece: str) -> str:
        """The text that is now safe to show. Nothing may be fed after a match."""
        text = self._held + piece
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if self._regexes and piece:
            matches += [(len(text) - rest, len(text) - rest, pattern) for rest, pattern in self._search(piece)]
        if matches:
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._keep_stop else start]
        start = self._earliest_possible_start(text)
        self._held = text[start:]
        return text[:start]

    def release(self) -> str:
        """What was held back, now that no more text will come."""
        held, self._held = self._held, ""
        return held

    def _search(self, piece: str) -> list[tuple[int, str]]:
        """For each regex that matches, the number of characters after its match, and its pattern."""
        # A full window's first character is only context, or `^` would match there.
        start = int(len(self._window) > REGEX_WINDOW_CHARS)
        text = self._window + piece
        self._window = text[-REGEX_WINDOW_CHARS - 1 :]
        return [
            (len(text) - match.end(), regex.pattern) for regex in self._regexes if (match := regex.search(text, start))
        ]

    def _earliest_possible_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars and any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
