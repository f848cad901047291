"""Finds stop strings in text that arrives in pieces, and keeps their beginnings from the client."""

from collections.abc import Sequence


class StopMatcher:
    """The stop that is complete first wins, and the longest of those, so the size of the pieces never matters."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that is now safe to show. Nothing may be fed after a match."""
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        start = self._earliest_possible_start(text)
        self._held = text[start:]
        return text[:start]

    def release(self) -> str:
        """What was held back, now that no more text will come."""
        held, self._held = self._held, ""
        return held

    def _earliest_possible_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars and any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
