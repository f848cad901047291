"""What `/generate` and `/v1/score` make of a body, with no server."""

import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.api.body import MAX_ANSWERS
from splitserve.errors import StartupError
from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.intake import Intake
from splitserve.frontend.native import read_request
from splitserve.frontend.pairing import NO_TRANSFER_HOST, Site
from splitserve.frontend.preferences import read_preferences
from splitserve.frontend.requests import Limits
from splitserve.frontend.score import read_score_request
from splitserve.frontend.stops import REGEX_WINDOW_CHARS, StopMatcher
from splitserve.options import FrontendOptions
from splitserve.protocol.info import ModelInfo

VOCAB_SIZE, CONTEXT = 49152, 8192
INFO = ModelInfo(
    model_path="m",
    model_type="llama",
    architectures=[],
    vocab_size=VOCAB_SIZE,
    context_length=CONTEXT,
    eos_token_ids=[2],
    model_fingerprint="m",
    kv_fingerprint="k",
    hidden_size=4,
)
MODEL = ServedModel("m", INFO, None, FrontendOptions(), {})
LOGPROBS = {"return_logprob": True}
PROCESSOR = {"custom_logit_processor": "any"}


def jobs_of(queries):
    intake = Intake()
    try:
        return asyncio.run(intake.take(queries, MODEL, Limits(CONTEXT, CONTEXT), limits_totals=True))
    finally:
        intake.close()


def generate(fields, params=None):
    return jobs_of(read_request({"input_ids": [5, 6], "sampling_params": params or {}} | fields, MAX_ANSWERS).queries)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        (LOGPROBS | {"top_logprobs_num": 60000}, "top_logprobs_num", "at most 128"),
        (LOGPROBS | {"top_logprobs_num": [1, 1]}, "top_logprobs_num", "2 entries for 1 prompts"),
        (LOGPROBS | {"logprob_start_len": 3}, "logprob_start_len", "beyond the prompt's 2"),
        (LOGPROBS | {"logprob_start_len": 3, "return_hidden_states": True}, "logprob_start_len", "beyond"),
        (LOGPROBS | {"logprob_start_len": -2}, "logprob_start_len", ">= -1"),
        (LOGPROBS | {"token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob", "outside the vocabulary"),
        (LOGPROBS | {"token_ids_logprob": [1] * 1025}, "token_ids_logprob", "may have 1024"),
        (LOGPROBS | {"token_ids_logprob": [1, [1]]}, "token_ids_logprob", "one such list per prompt"),
        (LOGPROBS | {"return_text_in_logprobs": True}, "return_text_in_logprobs", "needs a tokenizer"),
        (LOGPROBS | {"input_ids": [[5]] * 512, "top_logprobs_num": 128}, "return_logprob", "the limit is 8388608"),
        *[
            ({"input_embeds": embeds}, "input_embeds", "")
            for embeds in (5, "abc", [], [[]], {}, [1.0], [[1, 2, 3]], [[1] * 4, [1]], [[1, 2, 3, [4]]], [["a"] * 4])
        ],
        *[({"input_embeds": [[0, 0, 0, value]]}, "input_embeds", "") for value in (None, 1e5, 1e300, 10**400, {})],
        (LOGPROBS | {"input_embeds": [[0] * 4], "logprob_start_len": 0}, "logprob_start_len", "no tokens"),
        ({"custom_logit_processor": '{"callable": "%s"}' % ("80" * 999)}, "custom_logit_processor", "entry point"),
        ({"background": True, "stream": True}, "background", "stream"),
        ({"priority": 2**63}, "priority", ""),
        ({"cache_salt": "s" * 1025}, "cache_salt", "1024"),
        ({"bootstrap_host": "a b"}, "bootstrap_host", ""),
        ({"bootstrap_room": -1}, "bootstrap_room", ""),
        ({"return_entropy": True}, "return_entropy", "not supported"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, field, cause):
    with pytest.raises(BadRequestError, match=re.escape(cause) or None) as refusal:
        generate(fields)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("fields", "params", "field"),
    [
        *[({}, {"logit_bias": bias}, "logit_bias") for bias in ({VOCAB_SIZE: 1}, {"-7": 1}, {"a": 1}, {"5": 1e10})],
        ({}, {"logit_bias": dict.fromkeys(range(65537), 1)}, "logit_bias"),
        *[({}, {"stop_token_ids": [id], "min_new_tokens": 3}, "stop_token_ids") for id in (VOCAB_SIZE, -7)],
        ({}, {"min_new_tokens": 129}, "min_new_tokens"),
        ({}, {"repetition_penalty": 0}, "repetition_penalty"),
        ({}, {"presence_penalty": 2.5}, "presence_penalty"),
        ({}, {"regex": "a", "ebnf": "root ::= 'a'"}, "ebnf"),
        ({}, {"json_schema": " " * (2**20 + 1)}, "json_schema"),
        ({}, {"json_schema": {"a": object()}}, "json_schema"),
        ({}, {"regex": "\ud800"}, "regex"),
        ({}, {"custom_params": {"token_ids": [1]}}, "custom_params"),
        *[(PROCESSOR, {"custom_params": bad}, "custom_params") for bad in ({"a": 2**70}, nested(33))],
        ({"input_ids": [[5]] * 2}, {"regex": "a" * 2**20, "n": 128}, "n"),
        ({"input_ids": [[5] * 8000] * 17}, {"n": 128}, "n"),
        ({}, {"beam_width": 2}, "beam_width"),
    ],
)
def test_a_bad_sampling_param_is_refused_by_name(fields, params, field):
    with pytest.raises(BadRequestError) as refusal:
        generate(fields, params)
    assert refusal.value.field.removesuffix("[0]") == f"sampling_params.{field}"


def test_the_last_id_of_the_vocabulary_is_allowed_everywhere():
    last = VOCAB_SIZE - 1
    params = {"logit_bias": {str(last): "1"}, "stop_token_ids": [last], "min_new_tokens": 3}
    (request,) = generate(LOGPROBS | {"input_ids": [last], "token_ids_logprob": [last]}, params)[0].samples
    assert (request.shaping.logit_bias, request.stop_token_ids) == ({last: 1.0}, [2, last])


def test_a_plain_request_asks_the_engine_for_nothing_extra():
    neutral = {"frequency_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "custom_params": {}, "regex": None}
    (request,) = generate({"return_logprob": False, "top_logprobs_num": 5, "cache_salt": ""}, neutral)[0].samples
    assert (request.shaping, request.inspection, request.cache_salt) == (None, None, "")


@pytest.mark.parametrize(("role", "max_new_tokens"), [("prefill", 1), ("decode", 128), ("unified", 128)])
def test_the_sentinel_host_never_reaches_an_engine(role, max_new_tokens):
    (job,) = generate({"bootstrap_host": NO_TRANSFER_HOST, "bootstrap_room": 1})
    ((request, handoff),) = Site(role, 8998).orders_of(job)
    assert (handoff, request.max_new_tokens) == (None, max_new_tokens)


def test_a_null_port_is_the_receivers_own_and_an_ipv6_host_loses_its_brackets():
    (job,) = generate({"bootstrap_host": "[::1]", "bootstrap_port": None, "bootstrap_room": 1})
    ((_, handoff),) = Site("decode", 8998).orders_of(job)
    assert (handoff.host, handoff.port, handoff.room) == ("::1", 8998, 1)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"items": []}, "items"),
        ({"items": ["text"]}, "items"),
        ({"items": [[6]] * 4097}, "items"),
        ({"query": [5] * 8000, "items": [[6]] * 4096}, "items"),
        ({"items": [[6], [VOCAB_SIZE]]}, "items[1]"),
        ({"session_params": {"id": "s"}}, "session_params"),
        ({"label_token_ids": []}, "label_token_ids"),
        ({"label_token_ids": [VOCAB_SIZE]}, "label_token_ids"),
    ],
)
def test_a_bad_score_is_refused_by_name(changes, field):
    body = {"query": [5], "items": [[6]], "label_token_ids": [7]} | changes
    with pytest.raises(BadRequestError) as refusal:
        jobs_of(read_score_request(body, MAX_ANSWERS).queries)
    assert refusal.value.field == field


@pytest.mark.parametrize("text", ["[]", '{"n": 2}', '{"top_p": 7}', '{"topk": 1}', '{"stop_regex": "("}'])
def test_bad_preferences_fail_the_start(text):
    with pytest.raises(StartupError, match="--preferred-sampling-params"):
        read_preferences(text)


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?<=a)b", "a*", "(a{999}){999}", r"(\pL{99})+", "\ud800"])
def test_a_stop_regex_that_is_not_bounded_or_useful_is_refused(pattern):
    with pytest.raises(BadRequestError, match="stop_regex"):
        StopMatcher([], [pattern], keep_stop=False)


def test_a_pattern_that_backtracks_for_ever_elsewhere_is_searched_here():
    matcher = StopMatcher([], ["(a+)+b"], keep_stop=False)
    assert [matcher.feed("a" * 50) for _ in range(100)] == ["a" * 50] * 100
    assert (matcher.feed("bc"), matcher.matched) == ("b", "(a+)+b")


def test_the_start_of_a_regexs_window_is_not_the_start_of_the_text():
    matcher = StopMatcher([], ["^a"], keep_stop=False)
    for piece in "b" + "a" * 2 * REGEX_WINDOW_CHARS:
        matcher.feed(piece)
    assert matcher.matched is None


@settings(deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(st.lists(st.text("abé1", max_size=3), max_size=8), st.sampled_from(["aé", r"b\d", "a.*1", "^b", "é{2}|1a"]))
def test_a_stop_regex_ends_the_text_where_pythons_own_first_matches(pieces, pattern):
    matcher, shown, fed = StopMatcher(["111x"], [pattern], keep_stop=False), "", ""
    for piece in pieces:
        shown, fed = shown + matcher.feed(piece), fed + piece
        if match := re.search(pattern, fed):
            assert (shown, matcher.matched) == (fed[: match.end()], pattern)
            return
    assert (shown + matcher.release(), matcher.matched) == (fed, None)
