"""The calls that stop, slow or limit the scheduler, or empty its cache."""

import threading

from splitserve.engine.desk import Desk
from splitserve.engine.loop import EngineLoop
from splitserve.protocol.calls import ChangeSettings, Continue, FlushCache, Pause, RefusedError, SlowDown
from splitserve.scheduler.step import Capacity, PendingStep, Runner, StepPlan

BATCH_LIMITS = ("max_micro_batch_size", "pp_max_micro_batch_size")
ACCEPT_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")


class SlowedRunner:
    """Sleeps before each step, if it was told to. Being told anew ends the sleep that it is in."""

    def __init__(self, runner: Runner, desk: Desk) -> None:
        self._runner = runner
        self._sleep_s = 0.0
        self._changed = threading.Condition()
        desk.handle(SlowDown, self._slow_down)

    @property
    def capacity(self) -> Capacity:
        return self._runner.capacity

    def submit(self, plan: StepPlan) -> PendingStep:
        if self._sleep_s:
            with self._changed:
                self._changed.wait(self._sleep_s)
        return self._runner.submit(plan)

    async def _slow_down(self, call: SlowDown, frontend: bytes) -> None:
        if not 0 <= call.sleep_s <= call.timeout_s:
            raise RefusedError(f"a sleep of {call.sleep_s} s is not in [0, {call.timeout_s:g}]")
        with self._changed:
            self._sleep_s = call.sleep_s
            self._changed.notify()


class Pacing:
    def __init__(self, loop: EngineLoop, desk: Desk) -> None:
        self._loop = loop
        self._scheduler = loop.scheduler
        self._desk = desk
        desk.handle(FlushCache, lambda call, _: desk.until(self._try_flush))
        desk.handle(Pause, self._pause)
        desk.handle(Continue, lambda call, _: desk.on_loop(self._continue))
        desk.handle(ChangeSettings, self._change_settings)

    def _try_flush(self) -> bool:
        # A caller that has seen its last token takes the engine for idle, though a step past that may be in flight.
        self._loop.settle()
        scheduler = self._scheduler
        if scheduler.num_requests > (len(scheduler.waiting) if scheduler.is_paused else 0):
            raise RefusedError("the engine has requests; flush its cache when it is idle, or paused with retract")
        if scheduler.has_seated:
            return False  # the transfer of an aborted request is about to end
        scheduler.flush()
        return True

    async def _pause(self, call: Pause, frontend: bytes) -> None:
        await self._desk.on_loop(self._stop_stepping)
        if call.retract:
            await self._desk.until(self._try_retract)

    def _stop_stepping(self) -> None:
        self._scheduler.pauses.add("pause")
        self._loop.settle()

    def _try_retract(self) -> bool:
        if "pause" not in self._scheduler.pauses:
            return True  # another caller has continued it
        self._scheduler.retract(lambda request: True)
        return not self._scheduler.has_seated

    def _continue(self) -> None:
        self._scheduler.pauses.discard("pause")

    async def _change_settings(self, call: ChangeSettings, frontend: bytes) -> None:
        num_rows = self._loop.runner.capacity.num_rows
        for name, value in call.values.items():
            if name in BATCH_LIMITS:
                if type(value) is not int or not 1 <= value <= num_rows:
                    raise RefusedError(f"{name} must be a whole number from 1 to {num_rows}")
            elif name not in ACCEPT_THRESHOLDS:
                raise RefusedError(f"{name[:64]!r} cannot be set")
            elif value != 1:
                raise RefusedError(f"{name} can only be 1, since any other value would change the answers")
        if limits := [call.values[name] for name in BATCH_LIMITS if name in call.values]:
            await self._desk.on_loop(lambda: self._scheduler.limit_running(min(limits)))
