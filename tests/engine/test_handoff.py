"""Handoffs over real sockets between engine processes on the fake runner, where a wrong page changes the answer."""

import itertools
import os
import signal
import socket

import pytest
from msgspec.structs import replace

from engine_client import fake_engine, wait_until
from fake_runner import reference_output
from splitserve.protocol.messages import Abort, CachedTokens, CancelHandoff

PATIENT_S = 300  # so that a test which passes has not just waited for a deadline
IMPATIENT_S = 3

_prompt_numbers = itertools.count()


def new_prompt(length):
    """It shares no page with an earlier one."""
    return [*divmod(next(_prompt_numbers), 50), *(index % 50 for index in range(2, length))]


def prefill_engine(timeout_s=PATIENT_S, **options):
    return fake_engine(disaggregation_mode="prefill", disaggregation_timeout=timeout_s, **options)


def decode_engine(timeout_s=PATIENT_S, **options):
    return fake_engine(disaggregation_mode="decode", disaggregation_timeout=timeout_s, **options)


@pytest.fixture(scope="module")
def shared_engines():
    with prefill_engine(max_total_tokens=256) as prefill, decode_engine(max_total_tokens=256) as decode:
        yield prefill, decode


@pytest.fixture
def engines(shared_engines):
    yield shared_engines
    for engine in shared_engines:
        engine.client.wait_until_clean()


def begin(prefill, decode, prompt_ids, max_new_tokens=6, **fields):
    send, receive = prefill.handoff()
    sent = prefill.client.submit(prompt_ids, max_new_tokens, handoff=send, **fields)
    return sent, decode.client.submit(prompt_ids, max_new_tokens, handoff=receive, **fields)


def begin_and_hold_midway(prefill, decode):
    """Prefill stands still with 32 of 70 tokens computed."""
    num_steps = prefill.client.status().num_steps
    prefill.hold(after_steps=2)
    answers = begin(prefill, decode, new_prompt(70))
    wait_until(lambda: prefill.client.status().num_steps == num_steps + 2)
    return answers


def assert_right(decode, answer):
    request = decode.client.finish(answer).submit.request
    expected = reference_output(request.prompt_ids, request.max_new_tokens, stop_token_ids=request.stop_token_ids)
    assert request.output_ids + answer.token_ids == expected


def assert_prefilled_locally(decode, answer):
    assert_right(decode, answer)
    assert answer.cached_tokens.peer < len(answer.submit.request.prompt_ids)
    assert decode.client.status().num_failed_handoffs > 0
    decode.client.wait_until_clean()


@pytest.mark.parametrize("length", [2, 4, 16, 17, 70])
def test_decode_computes_nothing_of_the_prompt_and_prefill_emits_nothing(engines, length):
    prefill, decode = engines
    num_steps = decode.client.status().num_steps
    sent, received = begin(prefill, decode, new_prompt(length), 6)
    assert_right(decode, received)
    assert (prefill.client.finish(sent).finish.reason, sent.token_ids) == ("handed_off", [])
    assert (received.cached_tokens, decode.client.status().num_steps) == (CachedTokens(peer=length), num_steps + 5)


@pytest.mark.parametrize("first", [0, 1], ids=["prefill", "decode"])
def test_either_side_may_come_first(engines, first):
    prompt_ids, sides, answers = new_prompt(30), engines[0].handoff(), {}
    answers[first] = engines[first].client.submit(prompt_ids, 6, handoff=sides[first])
    wait_until(lambda: engines[first].client.status().num_queued)
    answers[1 - first] = engines[1 - first].client.submit(prompt_ids, 6, handoff=sides[1 - first])
    assert_right(engines[1], answers[1])
    assert answers[1].cached_tokens.peer == 30


@pytest.mark.parametrize(("num_on_prefill", "num_on_decode"), [(0, 20), (20, 0), (8, 40), (40, 8)])
def test_each_side_has_its_own_prefix_hits(engines, num_on_prefill, num_on_decode):
    prompt_ids = new_prompt(50)
    for engine, num_tokens in zip(engines, (num_on_prefill, num_on_decode), strict=True):
        engine.client.generate(prompt_ids[: num_tokens + 1], 0)
    sent, received = begin(*engines, prompt_ids)
    assert_right(engines[1], received)
    assert received.cached_tokens == CachedTokens(device=num_on_decode, peer=50 - num_on_decode)
    assert engines[0].client.finish(sent).cached_tokens == CachedTokens(device=num_on_prefill)


@pytest.mark.parametrize("ending", ["no tokens", "one token", "stop", "resumed"])
def test_decode_emits_the_first_token_even_when_it_is_the_last(engines, ending):
    prompt_ids = new_prompt(10)
    fields = {
        "no tokens": {"max_new_tokens": 0},
        "one token": {"max_new_tokens": 1},
        "stop": {"stop_token_ids": reference_output(prompt_ids, 1)},
        "resumed": {"output_ids": reference_output(prompt_ids, 5)},
    }[ending]
    num_steps = engines[1].client.status().num_steps
    sent, received = begin(*engines, prompt_ids, **fields)
    assert_right(engines[1], received)
    assert (received.cached_tokens.peer, engines[1].client.status().num_steps) == (10, num_steps)
    assert engines[0].client.finish(sent).finish.reason == "handed_off"


def test_many_times_more_than_both_pools_hold_goes_through_in_opposite_orders(engines):
    prefill, decode = engines
    jobs = [(new_prompt(100 + index), *prefill.handoff()) for index in range(40)]
    senders = [prefill.client.submit(prompt_ids, 30, handoff=send) for prompt_ids, send, _ in jobs]
    for received in [decode.client.submit(prompt_ids, 30, handoff=receive) for prompt_ids, _, receive in jobs[::-1]]:
        assert_right(decode, received)
        assert received.cached_tokens.peer == len(received.submit.request.prompt_ids)
    assert {prefill.client.finish(sent).finish.reason for sent in senders} == {"handed_off"}


def test_an_abort_on_decode_ends_the_sender_too(engines):
    prefill, decode = engines
    sent, received = begin_and_hold_midway(prefill, decode)
    decode.client.send(Abort(received.submit.rid, 0))
    assert decode.client.finish(received).finish.reason == "abort"
    decode.client.wait_until_clean()
    prefill.let_go()
    assert prefill.client.finish(sent).finish.status_code == 503


def test_an_abort_on_prefill_leaves_the_rest_of_the_prompt_to_decode(engines):
    prefill, decode = engines
    sent, received = begin_and_hold_midway(prefill, decode)
    prefill.client.send(Abort(sent.submit.rid, 0))
    prefill.client.status()
    prefill.let_go()
    assert prefill.client.finish(sent).finish.reason == "abort"
    assert_prefilled_locally(decode, received)


def test_a_cancelled_handoff_does_not_wait_for_its_deadline(engines):
    prefill, decode = engines
    _, received = begin_and_hold_midway(prefill, decode)
    decode.client.send(CancelHandoff(received.submit.rid, 0))
    assert_prefilled_locally(decode, received)
    prefill.let_go()


def test_two_prompts_in_one_room_do_not_get_each_others_kv(engines):
    prefill, decode = engines
    send, receive = prefill.handoff()
    sent = prefill.client.submit(new_prompt(20), 6, handoff=send)
    assert_prefilled_locally(decode, decode.client.submit(new_prompt(20), 6, handoff=receive))
    assert "different tokens" in prefill.client.finish(sent).finish.message


def test_a_room_takes_one_sender(engines):
    prefill, decode = engines
    prompt_ids, (send, receive) = new_prompt(20), prefill.handoff()
    prefill.client.submit(prompt_ids, 6, handoff=send)
    assert "another sender" in prefill.client.generate(prompt_ids, 6, handoff=send).finish.message
    assert decode.client.generate(prompt_ids, 6, handoff=receive).cached_tokens.peer == 20


def test_a_side_that_does_not_suit_the_role_harms_nothing(engines):
    prefill, decode = engines
    send, receive = prefill.handoff()
    assert decode.client.generate(new_prompt(9), 6, handoff=send).finish.status_code == 503
    assert_prefilled_locally(prefill, prefill.client.submit(new_prompt(9), 6, handoff=receive))


def test_an_address_where_nothing_listens_means_a_local_prefill(engines):
    prefill, decode = engines
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for port in (unused.getsockname()[1], 0, 2**40):
            handoff = replace(prefill.handoff()[1], port=port)
            assert_prefilled_locally(decode, decode.client.submit(new_prompt(9), 6, handoff=handoff))


@pytest.mark.parametrize("cause", ["cluster secrets differ", "KV fingerprints differ"])
def test_strangers_get_no_kv_and_the_log_says_why(engines, tmp_path, capfd, cause):
    (tmp_path / "secret").write_text("known to decode alone")
    options = {"cluster_secret_file": str(tmp_path / "secret")} if "secrets" in cause else {"fingerprint": "other"}
    with decode_engine(**options) as decode:
        sent, received = begin(engines[0], decode, new_prompt(20))
        assert_prefilled_locally(decode, received)
    engines[0].client.send(Abort(sent.submit.rid, 0))
    assert received.cached_tokens == CachedTokens()
    assert cause in capfd.readouterr().err


def test_each_side_gives_up_on_a_peer_that_never_comes(capfd):
    with prefill_engine(IMPATIENT_S) as prefill, decode_engine(IMPATIENT_S) as decode:
        sent = prefill.client.submit(new_prompt(9), 6, handoff=prefill.handoff()[0])
        assert_prefilled_locally(decode, decode.client.submit(new_prompt(9), 6, handoff=prefill.handoff()[1]))
        assert "no receiver came" in prefill.client.finish(sent).finish.message
    assert "not paired in room" in capfd.readouterr().err


def test_a_slow_prefill_and_a_queued_decode_are_not_taken_for_dead():
    with (
        prefill_engine(IMPATIENT_S) as slow_prefill,
        prefill_engine(IMPATIENT_S) as prefill,
        decode_engine(IMPATIENT_S, max_running_requests=1) as decode,
    ):
        _, slow = begin_and_hold_midway(slow_prefill, decode)
        _, queued = begin(prefill, decode, new_prompt(70))
        wait_until(lambda: slow_prefill.client.status().stalled_s > 1.5 * IMPATIENT_S)
        assert prefill.client.status().num_used_tokens == 0
        slow_prefill.let_go()
        assert [decode.client.finish(answer).cached_tokens.peer for answer in (slow, queued)] == [70, 70]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_decode_takes_over_from_a_prefill_that_fails_midway(blow):
    timeout_s = IMPATIENT_S if blow == signal.SIGSTOP else PATIENT_S
    with prefill_engine() as prefill, decode_engine(timeout_s) as decode:
        _, received = begin_and_hold_midway(prefill, decode)
        os.kill(prefill.process.pid, blow)
        assert_prefilled_locally(decode, received)
        os.kill(prefill.process.pid, signal.SIGKILL)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_prefill_gets_its_memory_back_from_a_decode_that_fails_midway(blow):
    timeout_s = IMPATIENT_S if blow == signal.SIGSTOP else PATIENT_S
    with prefill_engine(timeout_s) as prefill, decode_engine() as decode:
        sent, _ = begin_and_hold_midway(prefill, decode)
        os.kill(decode.process.pid, blow)
        prefill.let_go()
        assert prefill.client.finish(sent).finish.status_code == 503
        prefill.client.wait_until_clean()
        os.kill(decode.process.pid, signal.SIGKILL)
