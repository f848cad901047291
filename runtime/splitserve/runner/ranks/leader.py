"""The `Runner` of an engine that has several ranks. It stands in the last stage, where tokens are drawn."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from splitserve.distributed.ranks import Ranks
from splitserve.runner.forward import Forward
from splitserve.runner.ranks.cadence import Cadence
from splitserve.runner.ranks.crew import Line
from splitserve.runner.ranks.orders import EmptyPass, Order, Tail
from splitserve.runner.ranks.plans import Handles, pack_plan
from splitserve.scheduler.step import Capacity, PendingStep, Runner, StepPlan, StepResult

PAUSE = "experts asleep"

Result = TypeVar("Result")


@dataclass
class RowEnd:
    num_first_tokens: int  # that the row was set up with
    num_drawn_tokens: int = 0
    last_token_id: int = 0


class RowEnds:
    """Earlier stages draw nothing, so a step tells them where its rows stand. No row has two draws in flight."""

    def __init__(self) -> None:
        self._ends: dict[int, RowEnd] = {}

    def before(self, plan: StepPlan) -> tuple[list[Tail], dict[int, RowEnd]]:
        """What the stages must be told, and the items that will draw."""
        self._ends |= {setup.row: RowEnd(len(setup.token_ids)) for setup in plan.setups}
        ends = [self._ends[row] for row in plan.rows]
        tails = [
            (row, end.num_first_tokens + end.num_drawn_tokens, end.last_token_id)
            for row, end in zip(plan.rows, ends, strict=True)
            if end.num_drawn_tokens
        ]
        return tails, {item: end for item, end in enumerate(ends) if plan.max_lengths[item] >= end.num_first_tokens}


@dataclass
class LedStep:
    leader: "Leader"
    plan: StepPlan
    drawing: dict[int, RowEnd]
    pending: PendingStep | None = None

    def result(self) -> StepResult:
        result = self.leader.wait_for(self)
        for item, end in self.drawing.items():
            end.num_drawn_tokens += len(result.token_ids[item])
            end.last_token_id = max(result.token_ids[item][-1], 0)
        return result


class Leader:
    def __init__(
        self, runner: Runner, forward: Forward, ranks: Ranks, line: Line, handles: Handles, cadence: Cadence
    ) -> None:
        self.num_retired_steps = 0
        self.is_asleep = False
        self._runner, self._forward, self._line, self._handles, self._cadence = runner, forward, line, handles, cadence
        self._row_ends = RowEnds() if ranks.stages.size > 1 else None
        # Where receiving blocks the host, its own part of a step waits, so that the next can enter the first stage.
        self._defers = ranks.stages.size > 1 and (ranks.shape.exchanges_tokens or not ranks.uses_nccl)
        self._deferred: deque[LedStep] = deque()

    @property
    def capacity(self) -> Capacity:
        return self._runner.capacity

    def submit(self, plan: StepPlan) -> PendingStep:
        tails, drawing = self._row_ends.before(plan) if self._row_ends else ([], {})
        self._cadence.begin_pass()
        self._line.tell(pack_plan(plan, tails, self._handles))
        self._deferred.append(step := LedStep(self, plan, drawing))
        if not self._defers:
            self._catch_up()
        return step

    def wait_for(self, step: LedStep) -> StepResult:
        while step.pending is None:
            self._run_oldest()
        with self._line.member.waiting_for(list(self._line.wires)):
            result = step.pending.result()
        self.num_retired_steps += 1
        return result

    def on_idle(self, pauses: set[str]) -> None:
        """An engine can take no step while one that has some of its experts sleeps."""
        self.keep_step()
        if self._cadence.does_any_other_rest != (PAUSE in pauses):
            pauses ^= {PAUSE}
            self._cadence.wake()

    def keep_step(self) -> None:
        """With no step in flight, make the passes that other engines have begun."""
        num_passes = 0 if self.is_asleep else self._cadence.num_owed_passes
        for _ in range(num_passes):
            self._cadence.begin_pass()
            self._line.tell(EmptyPass())
        for _ in range(num_passes):
            with self._forward.ranks.working():
                self._forward.run_empty()

    def ask(self, order: Order, do_own: Callable[[], Result]) -> tuple[Result, list[Any]]:
        """As `Line.ask`, on the loop's thread and after all steps so far."""
        self._catch_up()
        with self._line.member.waiting_for(list(self._line.wires)):
            return self._line.ask(order, do_own)

    def _catch_up(self) -> None:
        while self._deferred:
            self._run_oldest()

    def _run_oldest(self) -> None:
        step = self._deferred.popleft()
        with self._forward.ranks.working():
            step.pending = self._runner.submit(step.plan)
