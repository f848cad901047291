"""Who is admitted when: priorities, policies, shared prompts, salts and guides."""

import pytest

from fake_runner import reference_output
from scheduler_rig import FRONTEND, Rig
from splitserve.options import SchedulerOptions
from splitserve.protocol.requests import Grammar, Inspection, Sampling, Shaping
from splitserve.scheduler.guides import Refusal
from splitserve.scheduler.request import RequestKey
from splitserve.scheduler.waiting import MAX_OVERTAKES

RED, GREEN, BLUE = ([colour] * 8 for colour in (1, 2, 3))


def one_at_a_time(policy="fcfs"):
    """With RED + GREEN and BLUE in its cache."""
    rig = Rig(num_rows=1, options=SchedulerOptions(schedule_policy=policy))
    for prompt_ids in (RED + GREEN, BLUE):
        rig.submit(prompt_ids, 1)
    rig.run()
    rig.plans.clear()
    return rig


def last_prompt_tokens(rig):
    return [setup.token_ids[-1] for plan in rig.plans for setup in plan.setups]


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", [0, 1, 2, 3, 4]), ("lpm", [3, 1, 2, 4, 0]), ("dfs-weight", [3, 2, 1, 4, 0]), ("lof", [4, 3, 2, 1, 0])],
)
def test_a_policy_orders_the_queue(policy, order):
    rig = one_at_a_time(policy)
    for index, prefix in enumerate([[9], BLUE, RED, RED + GREEN, RED]):
        rig.submit([*prefix, index], max_new_tokens=1 + index)
    rig.run()
    assert last_prompt_tokens(rig) == order


def test_the_most_wanted_prefix_goes_first_even_if_it_is_the_shorter():
    rig = one_at_a_time("dfs-weight")
    for index, prefix in enumerate([RED + GREEN, BLUE, BLUE, BLUE]):
        rig.submit([*prefix, index], 1)
    rig.run()
    assert last_prompt_tokens(rig)[:2] == [1, 2]


def test_priority_comes_before_the_policy():
    rig = one_at_a_time("lof")
    for index, priority in enumerate([0, 5, -1, 5, 0]):
        rig.submit([index], max_new_tokens=1 + index, priority=priority)
    rig.run()
    assert last_prompt_tokens(rig) == [3, 1, 4, 0, 2]


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "dfs-weight", "lof", "random"])
@pytest.mark.parametrize("priority", [0, 1])
def test_an_endless_stream_of_favourites_starves_nobody(policy, priority):
    rig = one_at_a_time(policy)
    unloved = rig.submit([40], 1)
    while unloved.finish is None:
        rig.submit([*RED, 7], 2, priority=priority)
        rig.submit([*RED, 7], 2, priority=priority)
        rig.turn()
        assert len(rig.answers) < 1000
    assert last_prompt_tokens(rig).index(40) <= MAX_OVERTAKES


@pytest.mark.parametrize("side", [None, "receive"])
def test_samples_of_a_prompt_get_its_kv_once_and_hold_up_no_other_prompt(side):
    rig, prompts = Rig(max_step_tokens=200), [[*RED, *GREEN, 5], [*BLUE, *BLUE, 6]]
    cases = [(prompt_ids, Sampling(seed=seed)) for prompt_ids in prompts for seed in range(3)]
    answers = [rig.submit(prompt_ids, 4, sampling=sampling, side=side) for prompt_ids, sampling in cases]
    rig.run()
    assert [answer.token_ids for answer in answers] == [reference_output(ids, 4, sampling) for ids, sampling in cases]
    assert [answer.cached_tokens.device for answer in answers] == [0, 16, 16] * 2
    assert len(rig.plans[0].setups) == 2


def test_kv_is_shared_only_under_one_salt():
    rig, hits = Rig(), []
    for salt in ("a", "b", "", "a", ""):
        answer = rig.submit([*RED, 5], 1, cache_salt=salt)
        rig.run()
        hits.append(answer.cached_tokens.device)
    assert hits == [0, 0, 0, 8, 8]


def test_a_hit_stops_before_the_first_inspected_position():
    rig = one_at_a_time()
    answers = [rig.submit([*RED, *GREEN, 5], 1, inspection=Inspection(prompt_position=start)) for start in (8, 9)]
    rig.run()
    assert [answer.cached_tokens.device for answer in answers] == [4, 8]


def test_a_request_waits_for_its_guide_and_is_refused_with_it():
    rig = Rig()
    rig.guides.outcomes["("] = Refusal("regex: unclosed group")
    good, bad, aborted = (
        rig.submit(RED, 3, shaping=Shaping(grammar=Grammar(kind="regex", source=source))) for source in "a(b"
    )
    assert rig.scheduler.plan_step() is None
    rig.abort(aborted)
    assert len(rig.guides.open) == 2
    rig.run()
    assert good.token_ids == reference_output(RED, 3)
    assert (bad.finish.status_code, bad.finish.message) == (400, "regex: unclosed group")


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"shaping": Shaping(logit_bias={50: 1.0})}, "logit_bias"),
        ({"shaping": Shaping(logit_bias={-7: 1.0})}, "logit_bias"),
        ({"shaping": Shaping(logit_bias={1: float("nan")})}, "logit_bias"),
        ({"shaping": Shaping(repetition_penalty=0.0)}, "repetition_penalty"),
        ({"shaping": Shaping(frequency_penalty=float("nan"))}, "frequency_penalty"),
        ({"inspection": Inspection(num_top=51)}, "num_top"),
        ({"inspection": Inspection(chosen_ids=[50])}, "chosen_ids"),
        ({"inspection": Inspection(prompt_position=0)}, "prompt_position"),
        ({"inspection": Inspection(prompt_position=1), "side": "receive"}, "prompt_position"),
        ({"prompt_embeds": bytes(12)}, "input_embeds"),
    ],
)
def test_what_would_hurt_the_device_is_refused_by_name(fields, culprit):
    finish = Rig().submit(RED, 3, **fields).finish
    assert (finish.status_code, finish.message.partition(":")[0]) == (400, culprit)


def test_a_request_does_not_wait_for_pages_that_it_can_hit_already():
    rig = Rig(max_step_tokens=200)
    rig.submit([*RED, *GREEN], 1)
    rig.run()
    rig.submit([*RED, *GREEN, 5], 1, inspection=Inspection(prompt_position=1))
    rig.submit([*RED, *GREEN, 6], 1)
    assert len(rig.scheduler.plan_step().setups) == 2


def test_a_handoff_can_be_cancelled_while_the_grammar_compiles():
    rig = Rig()
    answer = rig.submit(RED, 3, side="receive", shaping=Shaping(grammar=Grammar(kind="regex", source="a")))
    rig.scheduler.handoffs.cancel_load(RequestKey(FRONTEND, answer.submit.rid, 0), "gone")
    rig.run()
    assert (answer.token_ids, answer.cached_tokens.peer) == (reference_output(RED, 3), 0)


def test_an_answer_that_has_begun_elsewhere_passes_a_full_queue():
    rig = Rig(num_rows=1, options=SchedulerOptions(max_queued_requests=2))
    older = [rig.submit([index], 4, priority=9) for index in range(3)]
    resumed = rig.submit(RED, 4, output_ids=reference_output(RED, 2))
    while resumed.finish is None:
        rig.turn()
    assert resumed.token_ids == reference_output(RED, 4)[2:]
    assert [answer.token_ids for answer in older] == [[]] * 3
    assert older[2].finish.is_busy


@pytest.mark.parametrize(("limit", "expected"), [(2, "12"), (4, "1230"), (9, "12304")])
def test_answers_that_have_begun_count_toward_the_requests_that_a_step_looks_at(limit, expected):
    rig = Rig()
    for num_resumed_tokens in (0, 2, 2, 2, 0):
        rig.submit(RED, 4, output_ids=reference_output(RED, 2)[:num_resumed_tokens])
    assert [request.rid for request in rig.scheduler.waiting.candidates(limit)] == list(expected)


def test_a_queued_request_whose_pages_are_asked_for_declines_and_stays():
    rig = Rig()
    answer = rig.submit(RED, 4)
    rig.offer_pages(answer)
    rig.run()
    assert (rig.transfers.declined_rooms, answer.token_ids) == ([0], reference_output(RED, 4))
