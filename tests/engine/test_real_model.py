"""Whole engines on a tiny model, against transformers."""

import pytest

from engine_client import real_engine
from splitserve.protocol.messages import Abort, CachedTokens, FetchFrontend
from splitserve.protocol.requests import Sampling
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy, write_tiny_model

SMALL = {"chunked_prefill_size": 32, "max_total_tokens": 512, "max_running_requests": 16}


@pytest.fixture(scope="module")
def overlapped(tiny_model):
    with real_engine(tiny_model, disaggregation_mode="decode", **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def synchronous(tiny_model):
    with real_engine(tiny_model, disaggregation_mode="prefill", disable_overlap_schedule=True, **SMALL) as engine:
        yield engine


@pytest.fixture(params=["overlapped", "synchronous"])
def client(request):
    client = request.getfixturevalue(request.param).client
    yield client
    client.wait_until_clean()


def hand_off(prefill, decode, prompt_ids, max_new_tokens, **fields):
    send, receive = prefill.handoff()
    sent = prefill.client.submit(prompt_ids, max_new_tokens, handoff=send, **fields)
    received = decode.client.generate(prompt_ids, max_new_tokens, handoff=receive, **fields)
    prefill.client.finish(sent)
    return received


def test_a_batch_of_chunked_prompts_matches_transformers(client, tiny_model):
    prompts = [distinct_ids(length, start=length) for length in (1, 15, 16, 17, 33, 97)]
    answers = client.generate_together([client.prepare(prompt_ids, 20) for prompt_ids in prompts])
    assert [answer.token_ids for answer in answers] == [reference_greedy(tiny_model, ids, 20) for ids in prompts]


def test_hits_on_a_prompt_and_on_an_answer_change_nothing(client, tiny_model):
    prompt_ids = distinct_ids(40, start=200)
    follow_up = prompt_ids + client.generate(prompt_ids, 30).token_ids + [5, 6]
    for ids, num_cached_tokens in ((prompt_ids, 32), (follow_up, 64)):
        answer = client.generate(ids, 8)
        assert (answer.token_ids, answer.cached_tokens.device) == (
            reference_greedy(tiny_model, ids, 8),
            num_cached_tokens,
        )


def test_preempted_requests_match_transformers(client, tiny_model):
    prompts = [distinct_ids(20, start=300 + index) for index in range(6)]
    answers = client.generate_together([client.prepare(prompt_ids, 100) for prompt_ids in prompts])
    assert any(answer.finish.num_preemptions for answer in answers)
    assert [answer.token_ids for answer in answers] == [reference_greedy(tiny_model, ids, 100) for ids in prompts]


def test_a_stop_token_is_the_last_token(client, tiny_model):
    expected = reference_greedy(tiny_model, distinct_ids(9), 6)
    answer = client.generate(distinct_ids(9), 30, stop_token_ids=expected[-1:])
    assert (answer.token_ids, answer.finish.reason) == (expected[: expected.index(expected[-1]) + 1], "stop")


def test_the_whole_pool_and_the_extremes_of_every_range_are_served(client):
    extreme = Sampling(temperature=1e300, top_k=2**40, top_p=1e-300, seed=2**64 - 1, sample_index=2**31 - 1)
    for sampling in (extreme, Sampling(temperature=1e-300, min_p=1.0)):
        answer = client.generate([VOCAB_SIZE - 1] * 508, 4, sampling=sampling)
        assert (answer.finish.reason, max(answer.token_ids) < VOCAB_SIZE) == ("length", True)


def test_an_aborted_request_stops_and_leaves_its_neighbour_alone(client, tiny_model):
    aborted, neighbour = client.submit(distinct_ids(5), 400), client.submit(distinct_ids(5, start=1), 20)
    client.send(Abort(aborted.submit.rid, 0))
    assert client.finish(aborted).finish.reason == "abort"
    assert client.finish(neighbour).token_ids == reference_greedy(tiny_model, distinct_ids(5, start=1), 20)


def test_a_seed_gives_one_answer_in_a_batch_resumed_elsewhere_and_handed_off(overlapped, synchronous):
    prompt_ids, client = distinct_ids(21, start=400), overlapped.client
    samplings = [Sampling(temperature=1.0, top_k=100, top_p=0.95, seed=seed) for seed in range(4)]
    alone = synchronous.client.generate(prompt_ids, 24, sampling=samplings[0]).token_ids
    assert hand_off(synchronous, overlapped, prompt_ids, 24, sampling=samplings[0]).token_ids == alone
    batch = client.generate_together([client.prepare(prompt_ids, 24, sampling=sampling) for sampling in samplings])
    assert batch[0].token_ids == alone
    assert len({tuple(answer.token_ids) for answer in batch}) == 4
    assert client.generate(prompt_ids, 24, sampling=samplings[0], output_ids=alone[:13]).token_ids == alone[13:]


def test_a_handoff_moves_just_the_kv_that_decode_lacks(overlapped, synchronous, tiny_model):
    for length, cached_tokens in ((50, CachedTokens(peer=50)), (131, CachedTokens(device=48, peer=83))):
        answer = hand_off(synchronous, overlapped, distinct_ids(length, start=450), 12)
        assert answer.token_ids == reference_greedy(tiny_model, distinct_ids(length, start=450), 12)
        assert answer.cached_tokens == cached_tokens


def test_kv_of_other_weights_is_not_taken(synchronous, tmp_path):
    other_model = write_tiny_model(tmp_path, seed=1)
    with real_engine(other_model, disable_radix_cache=True, **SMALL) as decode:
        answer = hand_off(synchronous, decode, distinct_ids(40), 12)
        assert decode.client.status().num_failed_handoffs == 1
    assert (answer.token_ids, answer.cached_tokens.peer) == (reference_greedy(other_model, distinct_ids(40), 12), 0)


def test_the_bundle_has_the_models_tokenizer(overlapped, tiny_model):
    bundle = overlapped.client.call(FetchFrontend())
    assert {"config.json", "tokenizer.json", "chat_template.jinja"} <= set(bundle.files)
    assert bundle.options.served_model_name == tiny_model
