"""Adapter slots as a budget, on the fake runner."""

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_rig import Rig
from splitserve.scheduler.adapters import Adapter


def rig_with(num_slots, **capacity):
    rig = Rig(num_adapter_slots=num_slots, **capacity)
    rig.scheduler.adapters.offered = {name: Adapter(name, None) for name in "abcd"}
    return rig


def loads_of(rig):
    """The adapters that the plans bring into slots. No row may find another's adapter in its slot."""
    slots, rows, loads = {}, {}, []
    for plan in rig.plans:
        for setup in plan.setups:
            rows[setup.row] = setup.adapter
            if setup.adapter and slots.get(setup.adapter.slot) != setup.adapter.adapter:
                slots[setup.adapter.slot] = setup.adapter.adapter
                loads.append(setup.adapter.adapter.digest)
        assert all(slots[rows[row].slot] is rows[row].adapter for row in plan.rows if rows[row])
    return "".join(loads)


def one_after_another(rig, names):
    for name in names:
        rig.submit([1, 2, 3], 2, adapter=name)
        rig.run()
    return loads_of(rig)


def test_the_adapter_that_was_unused_for_longest_is_evicted():
    assert one_after_another(rig_with(2), "abacab") == "abcb"


def test_a_pinned_adapter_keeps_its_slot():
    rig = rig_with(2)
    rig.scheduler.adapters.pinned = {"a"}
    assert one_after_another(rig, "abcdba") == "abcdb"


def test_others_pass_a_request_that_waits_for_a_slot_but_not_for_ever():
    rig = rig_with(1)
    rig.submit([1], 6, adapter="a")
    waiting, base = rig.submit([2], 2, adapter="b"), rig.submit([3], 1)
    for _ in range(3):
        rig.turn()
    assert (bool(base.finish), bool(waiting.finish)) == (True, False)
    for _ in range(60):
        rig.submit([4], 3, adapter="a")
        rig.turn()
    assert waiting.finish.reason == "length"


def test_a_request_for_an_adapter_that_is_not_held_may_go_elsewhere():
    assert rig_with(1).submit([1], 1, adapter="z").finish.status_code == 503


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([*"abcd", ""]), st.integers(1, 20), st.integers(0, 3), st.booleans())))
def test_slots_come_back_whatever_is_aborted_or_preempted(traffic):
    rig = rig_with(2, num_pages=(12,))
    for name, length, num_turns, aborts in traffic:
        answer = rig.submit(range(length), length, adapter=name)
        for _ in range(num_turns):
            rig.turn()
        if aborts:
            rig.abort(answer)
    rig.run()
    loads_of(rig)
    assert all(answer.finish.reason in ("length", "abort") for answer in rig.answers.values())
    assert rig.scheduler.adapters.is_idle
