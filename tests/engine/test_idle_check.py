from types import SimpleNamespace

import pytest

from splitserve.engine import idle_check
from splitserve.engine.inbox import Inbox


@pytest.fixture
def rig(monkeypatch):
    """On a clock that only a check moves, by 0.1 ms."""
    rig = SimpleNamespace(now_s=1.0, num_checks=0, inbox=Inbox())

    def check():
        rig.now_s += 1e-4
        rig.num_checks += 1

    clock = SimpleNamespace(monotonic=lambda: rig.now_s, thread_time=lambda: rig.now_s)
    monkeypatch.setattr(idle_check, "time", clock)
    rig.run = idle_check.IdleCheck(check, rig.inbox).run_when_due
    rig.run()
    assert rig.num_checks == 1
    return rig


def test_work_that_comes_soon_after_a_check_goes_first_and_is_still_announced(rig):
    rig.inbox.wake()
    rig.run()
    assert rig.num_checks == 1
    assert rig.inbox.is_woken_within(0)


def test_an_engine_that_stays_idle_checks_after_all(rig):
    rig.run()
    assert rig.num_checks == 2


def test_steady_work_does_not_put_the_check_off_for_good(rig):
    rig.inbox.wake()
    rig.now_s += 1
    rig.run()
    assert rig.num_checks == 2
