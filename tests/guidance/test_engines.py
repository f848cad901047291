"""Grammars in real engines, with overlap on and a pool so small that requests are preempted."""

import contextlib

import pytest
from msgspec.structs import replace

from engine_client import real_engine
from grammar_cases import BACKENDS, JUDGED
from splitserve.protocol.requests import Grammar, Sampling, Shaping
from tiny_models import EOS_ID, VOCAB_SIZE, distinct_ids, reference_greedy, tiny_tokenizer, write_tiny_model

END_IDS = [EOS_ID, 0]
MAX_TOKENS = 700
PADDED_VOCAB_SIZE = VOCAB_SIZE + 41


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has two end tokens, and more logits than its tokenizer has tokens."""
    return write_tiny_model(tmp_path_factory.mktemp("padded"), vocab_size=PADDED_VOCAB_SIZE, eos_token_id=END_IDS)


@pytest.fixture(scope="module")
def engines(model):
    """Each backend's engine. Handoffs go from the first to the second."""
    options = {"max_total_tokens": 1024, "page_size": 4}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(real_engine(model, grammar_backend=name, disaggregation_mode=role, **options))
            for name, role in zip(BACKENDS, ("prefill", "decode"), strict=True)
        }


@pytest.fixture(params=BACKENDS)
def engine(request, engines):
    yield engines[request.param]
    engines[request.param].client.wait_until_clean()


def fields(grammar, seed=0, **shaping):
    sampling = Sampling(temperature=1.0, seed=seed)
    return {"sampling": sampling, "stop_token_ids": END_IDS, "shaping": Shaping(grammar=grammar, **shaping)}


def text_of(token_ids):
    *text_ids, last_id = token_ids
    assert last_id in END_IDS
    assert max(text_ids) < VOCAB_SIZE
    return tiny_tokenizer().decode(text_ids)


def test_answers_match_in_a_crowd_that_is_preempted(engine, model):
    client = engine.client
    plain = client.prepare(distinct_ids(9), 40)
    cases = JUDGED * 3
    answers = [
        client.prepare(distinct_ids(20, start=seed), MAX_TOKENS, **fields(grammar, seed))
        for seed, (grammar, _) in enumerate(cases)
    ]
    long = Grammar(kind="regex", source="[0-9]{450}")
    growing = [client.prepare([9, 5 + seed], 452, **fields(long, seed)) for seed in range(3)]
    client.generate_together([plain, *growing, *answers])

    for answer, (_, judge) in zip(answers, cases, strict=True):
        judge(text_of(answer.token_ids))
    assert all(len(text := text_of(answer.token_ids)) == 450 and text.isdigit() for answer in growing)
    assert any(answer.finish.num_preemptions for answer in growing)
    assert {answer.finish.matched_token_id for answer in answers} == set(END_IDS)
    assert plain.token_ids == reference_greedy(model, distinct_ids(9), 40)
    status = client.status().grammars
    assert status.num_cache_hits >= 10
    assert (status.num_queued, status.num_failures) == (0, 0)


@pytest.mark.parametrize(("grammar", "judge"), JUDGED, ids=[grammar.kind for grammar, _ in JUDGED])
def test_an_answer_goes_on_after_a_resumption(engine, grammar, judge):
    prompt, request = distinct_ids(30, start=len(grammar.source)), fields(grammar, seed=5)
    whole = engine.client.generate(prompt, MAX_TOKENS, **request).token_ids
    judge(text_of(whole))
    for count in (1, len(whole) // 2, len(whole) - 1):
        resumed = engine.client.generate(prompt, MAX_TOKENS, output_ids=whole[:count], **request)
        assert resumed.token_ids == whole[count:]


@pytest.mark.parametrize(("grammar", "judge"), JUDGED, ids=[grammar.kind for grammar, _ in JUDGED])
def test_an_answer_goes_on_after_a_handoff_to_the_other_backend(engines, grammar, judge):
    prefill, decode = engines.values()
    prompt, request = distinct_ids(30, start=len(grammar.source))[::-1], fields(grammar, seed=5)
    send, receive = prefill.handoff()
    sent = prefill.client.submit(prompt, MAX_TOKENS, handoff=send, **request)
    received = decode.client.generate(prompt, MAX_TOKENS, handoff=receive, **request)
    assert (prefill.client.finish(sent).finish.reason, received.cached_tokens.peer > 0) == ("handed_off", True)
    judge(text_of(received.token_ids))


def test_the_grammar_begins_after_the_reasoning_and_outranks_a_minimum_length(engine):
    grammar = Grammar(kind="regex", source="yes", after_token_id=1)
    request = fields(grammar, logit_bias={1: 4.0}, min_new_tokens=MAX_TOKENS)
    token_ids = engine.client.generate([5, 6], MAX_TOKENS, **request).token_ids
    assert token_ids.index(1) > 0
    assert text_of(token_ids[token_ids.index(1) + 1 :]) == "yes"

    request["shaping"] = Shaping(grammar=replace(grammar, after_token_id=PADDED_VOCAB_SIZE))
    assert engine.client.generate([5, 6], 5, **request).finish.status_code == 400


def test_a_resumed_output_that_does_not_match_fails_its_own_request(engine):
    answer = engine.client.generate([5, 6], 9, output_ids=[300], **fields(Grammar(kind="regex", source="[0-9]+")))
    assert (answer.token_ids, answer.finish.status_code) == ([], 400)
    assert "300 does not match" in answer.finish.message
