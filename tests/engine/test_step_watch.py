"""A hang against a long step, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from splitserve.engine import step_watch
from splitserve.scheduler.step import DraftShape, StepPlan

WATCHDOG_S = 300
DECODE, PREFILL, LATE_CHUNK = (1, 100), (8192, 8192), (128, 100_000)  # new tokens, and the length after them


@pytest.fixture
def looks_stuck(monkeypatch):
    """Runs a step that takes so many seconds, and says what a heartbeat at its very end is told."""
    clock = SimpleNamespace(now=0.0, step_s=0.0)
    monkeypatch.setattr(step_watch, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def result():
        clock.now += clock.step_s
        return runner.is_stuck()

    runner = step_watch.WatchedRunner(SimpleNamespace(submit=lambda plan: SimpleNamespace(result=result)), WATCHDOG_S)

    def looks_stuck(shape, seconds, placements=(), draft=None):
        clock.step_s = seconds
        verdict = runner.submit(StepPlan([], [], [0], [shape[0]], [shape[1]], placements, draft)).result()
        clock.now += 1000  # of idling
        assert not runner.is_stuck()
        return verdict

    return looks_stuck


def test_a_step_like_earlier_ones_is_stuck_within_seconds(looks_stuck):
    assert not looks_stuck(PREFILL, 0.1)
    assert looks_stuck(DECODE, 8)
    assert looks_stuck(PREFILL, 8)


def test_a_step_larger_than_any_before_gets_time_in_proportion(looks_stuck):
    assert not looks_stuck(DECODE, 0.04)
    assert not looks_stuck(LATE_CHUNK, 200)
    assert not looks_stuck(PREFILL, 250)
    assert not looks_stuck(DECODE, 6)


def test_a_round_gets_time_for_its_drafts(looks_stuck):
    assert not looks_stuck(DECODE, 0.2)
    assert not looks_stuck(DECODE, 12, draft=DraftShape(8, 8, 64))
    assert looks_stuck(DECODE, 12)


def test_steps_of_text_say_nothing_of_how_long_a_picture_takes(looks_stuck):
    placements = [SimpleNamespace(is_new=True, picture=SimpleNamespace(num_tokens=64))]
    assert not looks_stuck(PREFILL, 0.1)
    assert not looks_stuck(PREFILL, 100, placements)
    assert not looks_stuck(PREFILL, 0.2, placements)
    assert looks_stuck(PREFILL, 100, placements)


def test_the_watchdog_bounds_even_the_first_step(looks_stuck):
    assert looks_stuck(PREFILL, WATCHDOG_S + 1)
    assert not looks_stuck(PREFILL, WATCHDOG_S - 1)
