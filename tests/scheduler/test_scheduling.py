import math
from array import array

import pytest

from fake_runner import VOCAB_SIZE, reference_output
from scheduler_rig import FRONTEND, Rig
from splitserve.cache.kv import CacheKey
from splitserve.cache.pool import PoolCorruptedError
from splitserve.options import SchedulerOptions
from splitserve.protocol.messages import CachedTokens
from splitserve.protocol.requests import Sampling


def prompt(length, first=0):
    """Prompts with different `first`s share no prefix."""
    return [first, *((7 * index) % VOCAB_SIZE for index in range(1, length))]


def step_sizes(rig):
    return [list(plan.num_new_tokens) for plan in rig.plans]


def answer_alone(rig, *args, **kwargs):
    answer = rig.submit(*args, **kwargs)
    rig.run()
    return answer


def test_prompts_as_long_as_the_budget_take_one_whole_step_each():
    rig = Rig(max_step_tokens=64, num_pages=(1024,), num_rows=16)
    for first in range(16):
        rig.submit(prompt(64, first), 1)
    rig.run()
    assert step_sizes(rig) == [[64]] * 16


def test_a_prompt_that_fits_the_next_step_is_not_cut_to_fill_this_one():
    rig = Rig(max_step_tokens=32)
    for first, length in enumerate([20, 20, 10]):
        rig.submit(prompt(length, first), 1)
    rig.run()
    assert step_sizes(rig) == [[20], [20, 10]]


def test_a_long_prompt_is_chunked_beside_an_answer_that_never_pauses():
    rig = Rig(max_step_tokens=16)
    rig.submit(prompt(4), 5)
    rig.submit(prompt(50, first=1), 1)
    rig.run()
    assert step_sizes(rig) == [[4, 12], [1, 15], [1, 15], [1, 8], [1]]


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(("max_new_tokens", "num_steps"), [(0, 1), (1, 1), (6, 6)])
def test_no_step_is_planned_past_the_length_limit(depth, max_new_tokens, num_steps):
    rig = Rig(depth=depth)
    answer = answer_alone(rig, prompt(5), max_new_tokens)
    assert (answer.finish.reason, len(answer.token_ids), len(rig.plans)) == ("length", max_new_tokens, num_steps)


def test_tokens_computed_past_a_stop_are_dropped():
    rig, expected = Rig(depth=3), reference_output(prompt(5), 3)
    answer = answer_alone(rig, prompt(5), 20, stop_token_ids=expected[-1:])
    assert len(rig.plans) == 5
    assert (answer.token_ids, answer.finish.reason, answer.finish.matched_token_id) == (expected, "stop", expected[-1])


def test_only_the_first_and_last_tokens_skip_the_report_interval():
    answer = answer_alone(Rig(), prompt(5), 11, report_interval=4)
    assert [len(output.token_ids) for output in answer.outputs] == [1, 4, 4, 2]


@pytest.mark.parametrize(("length", "num_cached"), [(3, 0), (8, 4), (9, 8), (11, 8)])
def test_a_repeated_prompt_hits_its_full_pages_but_computes_its_last_token(length, num_cached):
    rig = Rig()
    answer_alone(rig, prompt(length), 1)
    assert answer_alone(rig, prompt(length), 1).cached_tokens == CachedTokens(device=num_cached)


def test_a_prompt_hits_the_pages_of_a_request_that_is_still_running():
    rig = Rig()
    rig.submit(prompt(17), 30)
    rig.turn()
    assert answer_alone(rig, prompt(20), 1).cached_tokens.device == 16


def test_the_next_turn_of_a_chat_hits_the_last_answer():
    rig = Rig()
    first = answer_alone(rig, prompt(6), 11)
    assert answer_alone(rig, prompt(6) + first.token_ids + [1, 2], 1).cached_tokens.device == 16


def test_nothing_is_reused_with_the_radix_cache_off():
    rig = Rig(options=SchedulerOptions(disable_radix_cache=True))
    answer_alone(rig, prompt(17), 4)
    assert rig.scheduler.cache.num_evictable_pages == 0
    assert answer_alone(rig, prompt(17), 4).cached_tokens.device == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    rig = Rig(num_pages=(10,))
    for first in (0, 1, 0):
        answer_alone(rig, prompt(17, first), 1)
    answer_alone(rig, prompt(15, first=2), 1)
    assert answer_alone(rig, prompt(17, first=0), 1).cached_tokens.device == 16
    assert answer_alone(rig, prompt(17, first=1), 1).cached_tokens.device == 8


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_crowded_pool_preempts_the_youngest_without_thrashing(depth):
    rig = Rig(depth=depth, num_pages=(48,), num_rows=16)
    answers = [rig.submit(prompt(8, first), 64) for first in range(16)]
    rig.run()
    assert [answer.token_ids for answer in answers] == [reference_output(prompt(8, first), 64) for first in range(16)]
    preemptions = [answer.finish.num_preemptions for answer in answers]
    assert preemptions[0] == 0
    assert 0 < sum(preemptions) <= len(answers)


def test_a_request_may_fill_the_whole_pool_even_beside_its_cached_twin():
    rig = Rig(num_pages=(8,))
    for _ in range(2):
        assert answer_alone(rig, prompt(16), 16).token_ids == reference_output(prompt(16), 16)


def test_a_prompt_that_is_being_sent_is_not_preempted():
    rig = Rig(num_pages=(32,), max_step_tokens=2)
    older = rig.submit(prompt(2), 100)
    sent = rig.submit(prompt(72, first=1), 1, side="send")
    rig.run()
    assert (sent.finish.reason, sent.finish.num_preemptions) == ("handed_off", 0)
    assert (older.token_ids, older.finish.num_preemptions) == (reference_output(prompt(2), 100), 1)


def test_a_failed_load_keeps_the_pages_that_arrived():
    rig = Rig()
    answer = rig.submit(prompt(30), 4, side="receive")
    (request,) = rig.transfers.open
    for _ in range(3):
        rig.transfers.advance(request)
        rig.turn()
    rig.scheduler.handoffs.cancel_load(request.key, "gone")
    rig.run()
    assert (answer.token_ids, answer.cached_tokens) == (reference_output(prompt(30), 4), CachedTokens(peer=12))
    assert (step_sizes(rig)[0], rig.scheduler.counters.num_failed_loads) == ([18], 1)


@pytest.mark.parametrize("side", ["send", "receive"])
def test_a_handoff_without_its_peer_takes_no_memory_and_holds_up_nobody(side):
    rig = Rig(num_rows=1)
    rig.submit(prompt(30), 4, side=side)
    behind = rig.submit(prompt(5, first=1), 4)
    while rig.turn():
        pass
    assert behind.finish.reason == "length"
    assert rig.scheduler.cache.num_available_pages == rig.scheduler.cache.num_pages


@pytest.mark.parametrize(
    ("field", "changes"),
    [
        ("prompt_ids", {"prompt_ids": []}),
        ("prompt_ids", {"prompt_ids": [1, VOCAB_SIZE]}),
        ("prompt_ids", {"prompt_ids": [1, -7]}),
        ("prompt_ids", {"prompt_ids": [2**63]}),
        ("prompt_ids", {"prompt_ids": [1] * 256, "max_new_tokens": 0}),
        ("output_ids", {"output_ids": [VOCAB_SIZE]}),
        ("output_ids", {"output_ids": [1] * 4}),
        ("stop_token_ids", {"stop_token_ids": [-7]}),
        ("max_new_tokens", {"max_new_tokens": -1}),
        ("max_new_tokens", {"max_new_tokens": 2**62}),
        ("max_new_tokens", {"prompt_ids": [1] * 240, "max_new_tokens": 64}),
        ("report_interval", {"report_interval": 0}),
        ("temperature", {"sampling": Sampling(temperature=math.nan)}),
        ("temperature", {"sampling": Sampling(temperature=math.inf)}),
        ("top_k", {"sampling": Sampling(top_k=-1)}),
        ("top_p", {"sampling": Sampling(top_p=0)}),
        ("min_p", {"sampling": Sampling(min_p=1.5)}),
        ("seed", {"sampling": Sampling(seed=-1)}),
        ("sample_index", {"sampling": Sampling(sample_index=2**31)}),
    ],
)
def test_a_bad_request_ends_alone_with_the_name_of_its_field(field, changes):
    rig = Rig(num_pages=(64,), page_size=4)
    neighbour = rig.submit([VOCAB_SIZE - 1], 8)
    rig.turn()
    finish = answer_alone(rig, **{"prompt_ids": [1, 2], "max_new_tokens": 4} | changes).finish
    assert (finish.reason, finish.status_code, finish.message.partition(":")[0]) == ("error", 400, field)
    assert neighbour.token_ids == reference_output([VOCAB_SIZE - 1], 8)


def test_a_second_request_with_the_same_key_is_refused_and_the_first_goes_on():
    rig = Rig()
    answer = rig.submit(prompt(5), 4)
    rig.scheduler.add(FRONTEND, answer.submit)
    (refusal,) = rig.scheduler.take_outputs()[FRONTEND]
    rig.run()
    assert (refusal.finish.status_code, answer.token_ids) == (400, reference_output(prompt(5), 4))


def test_a_full_queue_answers_503_until_it_has_room():
    rig = Rig(options=SchedulerOptions(max_queued_requests=2))
    answers = [rig.submit(prompt(5), 2) for _ in range(3)]
    rig.run()
    answers.append(answer_alone(rig, prompt(5), 2))
    assert [answer.finish.status_code for answer in answers] == [None, None, 503, None]


@pytest.mark.parametrize("call", ["check_idle", "flush"])
@pytest.mark.parametrize("leaks", ["pages", "a pin"])
def test_the_idle_check_finds_a_leak(leaks, call):
    rig = Rig()
    answer_alone(rig, prompt(9), 1)
    rig.scheduler.cache.allocate(CacheKey(b"", array("I", prompt(9, first=1 if leaks == "pages" else 0)), 8), 0)
    with pytest.raises(PoolCorruptedError, match="leaked" if leaks == "pages" else "pinned"):
        getattr(rig.scheduler, call)()
