"""Finds out which request kills engines, so that it fails alone.

When an engine dies, all its requests look alike. Those that lose engine after engine with no progress in between are
suspects, and an engine tries only a few of them at a time, and then only one. So an innocent one soon runs apart from
the culprit, and clears itself with a few tokens.
"""

from splitserve.routing.generation import Generation
from splitserve.routing.link import EngineLink

MAX_STRIKES = 5
MAX_FAILURES = 16  # even with progress in between
CLEARING_TOKENS = 8
ROOM = 8  # of an engine, for suspects
_SHARE_BY_STRIKES = (0, 0, 1, ROOM, ROOM)


class Probation:
    def __init__(self) -> None:
        self._taken: dict[EngineLink, int] = {}
        self._suspects: dict[Generation, tuple[EngineLink, int]] = {}  # each with its engine, and its share of that

    def has_room(self, link: EngineLink, generation: Generation) -> bool:
        return self._taken.get(link, 0) + _SHARE_BY_STRIKES[generation.num_strikes] <= ROOM

    def begin(self, generation: Generation, link: EngineLink) -> None:
        if share := _SHARE_BY_STRIKES[generation.num_strikes]:
            self._suspects[generation] = link, share
            self._taken[link] = self._taken.get(link, 0) + share

    def end(self, generation: Generation) -> bool:
        """Whether that has made room for another."""
        if (place := self._suspects.pop(generation, None)) is None:
            return False
        link, share = place
        self._taken[link] -= share
        if not self._taken[link]:
            del self._taken[link]
        return True


def is_suspect(generation: Generation) -> bool:
    return _SHARE_BY_STRIKES[generation.num_strikes] > 0


def has_cleared_itself(generation: Generation) -> bool:
    return len(generation.output_ids) >= generation.num_tokens_at_strike + CLEARING_TOKENS


def strike(generation: Generation) -> bool:
    """Count a failed attempt. False if that was the last one."""
    generation.num_failures += 1
    generation.num_strikes += 1
    generation.num_tokens_at_strike = len(generation.output_ids)
    return generation.num_strikes < MAX_STRIKES and generation.num_failures < MAX_FAILURES
