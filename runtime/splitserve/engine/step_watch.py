"""Tells a step that hangs from one that is only long, by how long this engine's earlier steps took."""

import math
import operator
import time
from collections import deque
from dataclasses import dataclass

from splitserve.scheduler.pictures import count_new_tokens
from splitserve.scheduler.step import Capacity, PendingStep, Runner, StepPlan, StepResult

MIN_PATIENCE_S = 7.0
PATIENCE_FACTOR = 20

Size = tuple[int, int, int]  # the logarithms of a step's tokens, the keys that they attend to, and what it encodes


class WatchedRunner:
    """Only time inside the runner counts, so a pause, a slow-down or a weight update is never taken for a hang."""

    def __init__(self, runner: Runner, max_patience_s: float) -> None:
        self._runner = runner
        self._max_patience_s = max_patience_s
        self._last_seconds: dict[Size, float] = {}
        self._sizes: deque[Size] = deque()  # of the steps in flight
        self._entered_at: float | None = None

    @property
    def capacity(self) -> Capacity:
        return self._runner.capacity

    def is_stuck(self) -> bool:
        """Any thread may ask."""
        entered_at = self._entered_at
        elapsed_s = 0.0 if entered_at is None else time.monotonic() - entered_at
        if elapsed_s <= MIN_PATIENCE_S or elapsed_s > self._max_patience_s:
            return elapsed_s > self._max_patience_s
        return elapsed_s > PATIENCE_FACTOR * max(map(self._expected_seconds, self._sizes.copy()), default=math.inf)

    def submit(self, plan: StepPlan) -> PendingStep:
        self._sizes.append(_size_of(plan))
        self._entered_at = submitted_at = time.monotonic()
        pending = self._runner.submit(plan)
        self._entered_at = None
        return _WatchedStep(self, pending, submitted_at)

    def wait_for(self, pending: PendingStep, submitted_at: float) -> StepResult:
        self._entered_at = time.monotonic()
        result = pending.result()
        self._entered_at = None
        self._last_seconds[self._sizes.popleft()] = time.monotonic() - submitted_at
        return result

    def _expected_seconds(self, size: Size) -> float:
        """At most: work no more than doubles from one size to the next, and a step is no slower than a larger one."""
        bounds = (
            seconds * 2.0 ** max(size[0] - seen[0] + 1, size[1] - seen[1] + 1, 0)
            for seen, seconds in self._last_seconds.copy().items()
            if seen[2] >= size[2]
        )
        return min(bounds, default=math.inf)


@dataclass(frozen=True, slots=True)
class _WatchedStep:
    runner: WatchedRunner
    pending: PendingStep
    submitted_at: float

    def result(self) -> StepResult:
        return self.runner.wait_for(self.pending, self.submitted_at)


def _size_of(plan: StepPlan) -> Size:
    width = plan.draft.num_nodes if plan.draft else 1
    num_tokens = width * sum(plan.num_new_tokens)
    num_keys: int = width * sum(map(operator.mul, plan.num_new_tokens, plan.max_lengths))
    return num_tokens.bit_length(), num_keys.bit_length(), count_new_tokens(plan.placements).bit_length()
