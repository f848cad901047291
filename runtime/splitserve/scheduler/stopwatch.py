"""Times the stages between a request's admission and its first token, for traces. No decision depends on it."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.laps_s: dict[str, float] = {}  # in their order
        self._lap_began_at: float | None = None

    def start(self) -> None:
        self._lap_began_at = time.monotonic()

    def lap(self, stage: str) -> None:
        """`stage` has ended. Only its first end counts, and none before the start."""
        if self._lap_began_at is not None and stage not in self.laps_s:
            now = time.monotonic()
            self.laps_s[stage], self._lap_began_at = now - self._lap_began_at, now
