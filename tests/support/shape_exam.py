"""Requests that take every path of a step, for comparing an engine of several ranks with a single process."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from small_engines import small_engine
from tiny_models import distinct_ids

GREEDY = {"temperature": 0, "max_new_tokens": 10, "ignore_eos": True}
TIGHT = {"chunked_prefill_size": 24, "max_total_tokens": 160}  # prompts are cut, and requests wait for pages
SHAPE_NAMES = ("tp_", "pp_", "dp_", "ep_", "tbo_", "enable_dp", "enable_two", "gpu_id", "load_balance")

QUESTIONS = [
    {"input_ids": distinct_ids(70), "sampling_params": GREEDY},
    {"input_ids": distinct_ids(1, 5), "sampling_params": GREEDY | {"max_new_tokens": 20}},
    {"input_ids": distinct_ids(9, 9), "sampling_params": GREEDY | {"temperature": 1, "top_k": 20, "sampling_seed": 7}},
    {"input_ids": distinct_ids(13, 20), "sampling_params": GREEDY | {"frequency_penalty": 2, "logit_bias": {"9": 4}}},
    {"input_ids": distinct_ids(6, 30), "sampling_params": GREEDY | {"regex": "[ab]{2}-[0-9]{6}", "ignore_eos": False}},
    {"input_ids": distinct_ids(31, 40), "sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0},
    {"input_ids": distinct_ids(4, 50) * 5, "sampling_params": GREEDY},
]


def ask_all(engine, questions):
    with ThreadPoolExecutor(len(questions)) as threads:
        return list(threads.map(lambda question: engine.generate(**question), questions))


def logprobs_of(reply):
    entries = [
        *reply["meta_info"].get("input_token_logprobs", ()),
        *reply["meta_info"].get("output_token_logprobs", ()),
    ]
    return [logprob for logprob, *_ in entries if logprob is not None]


def assert_alike(replies, expected):
    assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
    for reply, other in zip(replies, expected, strict=True):
        assert logprobs_of(reply) == pytest.approx(logprobs_of(other), abs=2e-3)


@functools.cache
def plain_replies(model_path, **settings):
    with small_engine(model_path, **settings) as engine:
        return ask_all(engine, QUESTIONS)


def pass_exam(engine, expected):
    """All at once, and then two alone, so that other engines and stages are idle and prefixes are cached."""
    replies = ask_all(engine, QUESTIONS)
    assert_alike(replies, expected)
    for index in (0, 4):
        replies.append(engine.generate(**QUESTIONS[index]))
        assert_alike(replies[-1:], [expected[index]])
    return replies


def assert_shape_changes_nothing(model_path, **settings):
    others = {name: value for name, value in settings.items() if not name.startswith(SHAPE_NAMES)}
    with small_engine(model_path, **TIGHT | settings) as engine:
        return pass_exam(engine, plain_replies(model_path, **others))
