"""With several stages, steps are planned so that each stage has one."""

from fake_runner import reference_output
from scheduler_rig import Rig


def test_answers_take_turns_in_as_many_shifts_as_there_are_stages():
    rig = Rig(num_stages=3, depth=4)
    answers = [rig.submit([start, 1, 2], 12) for start in range(6)]
    rig.run()
    assert [answer.token_ids for answer in answers] == [reference_output([start, 1, 2], 12) for start in range(6)]
    shifts = [sorted(plan.rows) for plan in rig.plans[1:25]]
    assert all(len(rows) == 2 for rows in shifts)
    assert shifts == shifts[:3] * 8


def test_the_chunks_of_a_prompt_follow_each_other_without_a_wait():
    rig = Rig(num_stages=3, depth=4, max_step_tokens=8)
    rig.submit(range(40), 1)
    for _ in range(3):
        rig.turn()
    assert (len(rig.plans), rig.scheduler.counters.num_steps) == (3, 0)
