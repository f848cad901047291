"""A histogram's counts. Unlike prometheus_client's it takes no lock, takes many equal values at once, and travels."""

import bisect
from collections.abc import Sequence

from splitserve.protocol.status import Distribution


class Tally:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = list(bounds)
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def add(self, value: float, count: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += count
        self._total += value * count

    def snapshot(self) -> Distribution:
        return Distribution(bounds=self._bounds, counts=list(self._counts), total=self._total)
