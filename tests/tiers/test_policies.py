"""When KV goes down the tiers and comes back, with each copy under the test's control."""

from unittest import mock

import pytest

from fake_runner import FakeHostPages, reference_output
from scheduler_rig import Rig
from splitserve.protocol.messages import CachedTokens
from stepped_tiers import SteppedTiers

PROMPT, OTHER, THIRD = ([first, *range(1, 33)] for first in (7, 8, 9))


def make_rig(num_pages=10, num_blocks=50, **options):
    """Pages have 4 tokens and blocks 8, and the pool holds one prompt."""
    return Rig(num_pages=(num_pages,) * 2, tiers=SteppedTiers(num_blocks, block_pages=2, **options))


def ask(rig, prompt, **fields):
    answer = rig.submit(prompt, 3, **fields)
    rig.run()
    assert answer.token_ids == ([] if fields.get("side") == "send" else reference_output(prompt, 3))
    return answer.cached_tokens


def turn_often(rig):
    for _ in range(20):
        rig.turn()


@pytest.mark.parametrize("side", [None, "send"])
def test_what_the_device_has_evicted_comes_back_from_the_host_also_for_a_handoff(side):
    rig = make_rig()
    ask(rig, PROMPT)
    ask(rig, OTHER)
    assert ask(rig, PROMPT, side=side) == CachedTokens(device=4, host=28)
    assert ask(rig, PROMPT, cache_salt="another tenant") == CachedTokens()


@pytest.mark.parametrize(
    ("policy", "num_saved"),
    [("write_through", [32, 32, 64]), ("write_through_selective", [0, 32, 32]), ("write_back", [0, 0, 32])],
)
def test_each_policy_copies_at_its_own_time(policy, num_saved):
    rig, seen = make_rig(num_pages=22, hicache_write_policy=policy), []
    for prompt in (PROMPT, PROMPT, OTHER):
        ask(rig, prompt)
        seen.append(rig.tiers.status().num_saved_tokens)
    assert seen == num_saved
    rig.scheduler.cache.flush()
    assert ask(rig, PROMPT).host == 32


def test_a_copy_holds_no_page_and_is_thrown_away_if_its_page_was_reused():
    rig = make_rig()
    for prompt in (PROMPT, OTHER):
        answer = rig.submit(prompt, 3)
        turn_often(rig)
        assert answer.finish is not None
    rig.run()
    assert ask(rig, PROMPT) == CachedTokens(device=4)


def test_a_restore_that_fails_is_a_miss_and_is_logged_under_the_clients_id(caplog):
    rig = make_rig()
    ask(rig, PROMPT)
    rig.scheduler.cache.flush()
    answer = rig.submit(PROMPT, 3)
    (request,) = rig.scheduler.requests
    request.client_rid = "the client's"
    with mock.patch.object(FakeHostPages, "load", side_effect=OSError):
        rig.run()
    assert (answer.token_ids, answer.cached_tokens) == (reference_output(PROMPT, 3), CachedTokens())
    (line,) = (record for record in caplog.records if "from host memory" in record.message)
    assert line.rid == "the client's"
    assert "the client's" in line.message


def test_other_requests_step_while_one_is_restored_and_its_pages_outlast_its_abort():
    rig = make_rig(num_pages=30)
    ask(rig, PROMPT)
    rig.scheduler.cache.flush()
    restored, other = rig.submit(PROMPT, 3), rig.submit(OTHER, 3)
    turn_often(rig)
    assert (restored.outputs, other.token_ids) == ([], reference_output(OTHER, 3))
    rig.abort(restored)
    turn_often(rig)
    assert rig.scheduler.cache.num_available_pages == 30 - 9
    rig.run()
    assert rig.scheduler.cache.num_available_pages == 30


def test_a_full_host_gives_up_the_ends_of_its_oldest_prefixes():
    rig = make_rig(num_blocks=10)
    for prompt in (PROMPT, OTHER, THIRD):
        ask(rig, prompt)
    rig.scheduler.cache.flush()
    assert ask(rig, PROMPT).host == 16


def test_an_answers_blocks_go_before_those_of_its_prompt():
    rig = make_rig(num_pages=20, num_blocks=8)
    answer = rig.submit(PROMPT, 33)
    rig.run()
    ask(rig, OTHER)
    rig.scheduler.cache.flush()
    assert ask(rig, PROMPT + answer.token_ids).host == 32


def test_write_back_copies_the_busy_beginning_of_what_it_evicts():
    rig = make_rig(num_pages=22, hicache_write_policy="write_back")
    for first in range(4):
        ask(rig, PROMPT[:16] + [first] * 25)
    rig.scheduler.cache.flush()
    assert ask(rig, PROMPT[:16] + [0] * 25).host == 40


def test_a_queue_that_is_longer_than_the_host_tier_gets_all_its_hits():
    rig, prompts = make_rig(has_store=True, num_blocks=12), [[first, *PROMPT[1:]] for first in range(8)]
    for prompt in prompts:
        ask(rig, prompt)
    rig.scheduler.flush()
    rig.scheduler.pauses.add("pause")
    answers = [rig.submit(prompt, 3) for prompt in prompts]
    while rig.tiers.run_job():
        rig.turn()
    rig.scheduler.pauses.clear()
    rig.run()
    assert [answer.cached_tokens.storage for answer in answers] == [32] * 8


def test_the_tiers_tell_while_they_read_pages_that_no_request_holds():
    rig = make_rig()
    rig.submit(PROMPT, 3)
    while not rig.scheduler.is_idle:
        rig.turn()
    rig.turn()
    assert rig.scheduler.tiers.is_copying
    while rig.tiers.run_job():
        rig.turn()
    assert not rig.scheduler.tiers.is_copying


def test_a_chats_next_turn_mends_a_gap_in_the_store():
    rig, longer = make_rig(num_pages=20, has_store=True), PROMPT + OTHER[:8]
    ask(rig, PROMPT)
    rig.tiers.store.records.clear()
    ask(rig, longer)
    rig.scheduler.flush()
    assert ask(rig, longer).storage == 40


def stored_rig(**options):
    rig = make_rig(has_store=True, **options)
    ask(rig, PROMPT)
    rig.scheduler.flush()
    return rig


def test_a_prefetch_may_be_longer_than_the_reads_that_can_be_open():
    rig = stored_rig(num_blocks=12)
    assert ask(rig, PROMPT) == CachedTokens(storage=32)
    rig.scheduler.cache.flush()
    assert ask(rig, PROMPT) == CachedTokens(host=32)


def test_at_its_deadline_a_request_goes_on_with_what_has_come():
    rig = stored_rig()
    answer = rig.submit(PROMPT, 3)
    for lane in ("kv-look-up", "kv-read", "kv-read"):
        assert rig.tiers.run_job(lane=lane)
        turn_often(rig)
    assert answer.outputs == []
    rig.tiers.pass_deadlines()
    turn_often(rig)
    rig.run()
    assert (answer.cached_tokens, answer.token_ids) == (CachedTokens(storage=16), reference_output(PROMPT, 3))
    assert rig.tiers.status().storage_faults["timeout"] == 1


def test_a_store_that_hangs_delays_one_request_and_is_not_asked_again_until_it_answers():
    rig = stored_rig()
    first = rig.submit(OTHER, 3)
    rig.tiers.pass_deadlines()
    turn_often(rig)
    second = rig.submit(THIRD, 3)
    turn_often(rig)
    assert [each.finish.reason for each in (first, second)] == ["length"] * 2
    rig.run()
    assert ask(rig, PROMPT).storage == 32


def test_reads_that_hang_delay_one_request_too():
    rig = stored_rig()
    rig.submit(PROMPT, 3)
    rig.tiers.run_job(lane="kv-look-up")
    rig.turn()
    rig.tiers.pass_deadlines()
    turn_often(rig)
    second = rig.submit(OTHER, 3)
    turn_often(rig)
    assert second.finish.reason == "length"


def test_with_best_effort_no_request_waits():
    rig = stored_rig(hicache_storage_prefetch_policy="best_effort")
    answer = rig.submit(PROMPT, 3)
    turn_often(rig)
    assert answer.finish.reason == "length"
