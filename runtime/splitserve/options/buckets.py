"""The bounds of a histogram, as flags give them."""

import math
from collections.abc import Iterable, Sequence

from splitserve.errors import OptionError

MAX_BUCKETS = 256


def checked_bounds(flag: str, bounds: Iterable[float]) -> tuple[float, ...]:
    ordered = tuple(sorted(set(bounds)))
    if not 0 < len(ordered) <= MAX_BUCKETS or not all(0 <= bound < math.inf for bound in ordered):
        raise OptionError(f"{flag}: expected 1 to {MAX_BUCKETS} finite numbers, none of them negative")
    return ordered


def bounds_by_rule(flag: str, rule: Sequence[str] | None) -> tuple[float, ...] | None:
    """None stands for the default ones."""
    try:
        match rule:
            case None | ["default"]:
                return None
            case ["custom", *bounds]:
                return checked_bounds(flag, map(float, bounds))
            case ["tse", middle, base, count] if float(base) > 1 and 0 < int(count) < MAX_BUCKETS - 1:
                distances = [float(base) ** power for power in range(1, math.ceil(int(count) / 2) + 1)]
                offsets = [0, *distances, *(-distance for distance in distances)]
                return checked_bounds(flag, (max(float(middle) + offset, 0) for offset in offsets))
    except (ValueError, OverflowError):
        pass
    raise OptionError(
        f"{flag}: expected `default`, `custom` and up to {MAX_BUCKETS} bounds, or `tse MIDDLE BASE COUNT` with a base "
        "above 1"
    )
