"""Logit processors in a real engine: the built-in ones, and one that a package offers through its entry point."""

import pytest
import torch

from engine_client import real_engine
from processor_package import install, installed_for_children
from splitserve.errors import StartupError
from splitserve.guidance.builtin_processors import DisallowedTokens, ThinkingBudget
from splitserve.guidance.plugin import ProcessorContext
from splitserve.guidance.processors import installed_processors
from splitserve.protocol.requests import Grammar, NamedProcessor, Shaping
from tiny_models import EOS_ID, VOCAB_SIZE, reference_greedy, reference_model

START, END = 400, 401
MARKERS = {"start_token_id": START, "end_token_id": END}


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    with (
        installed_for_children(tmp_path_factory.mktemp("site")),
        real_engine(tiny_model, enable_custom_logit_processor=True) as engine,
    ):
        yield engine.client


def generate(client, prompt, name, params, grammar=None, **fields):
    shaping = Shaping(processor=NamedProcessor(name=name, params=params), grammar=grammar)
    return client.generate(prompt, 12, shaping=shaping, **fields)


def test_a_package_s_processor_steers_and_resumes(client):
    assert generate(client, [5, 9], "count_on", {"step": 3}).token_ids == list(range(12, 48, 3))
    assert generate(client, [5, 9], "count_on", {"step": 3}, output_ids=[70] * 10).token_ids == [73, 76]


@pytest.mark.parametrize("name", ["disallowed_tokens", "DisallowedTokensLogitsProcessor"])
def test_disallowed_tokens_equal_suppressed_ones_in_transformers(client, tiny_model, name):
    banned = reference_greedy(tiny_model, [5, 9], 12)[::2]
    expected = reference_model(tiny_model).generate(
        torch.tensor([[5, 9]]), max_new_tokens=12, do_sample=False, eos_token_id=None, suppress_tokens=banned
    )
    assert generate(client, [5, 9], name, {"token_ids": banned}).token_ids == expected[0, 2:].tolist()


def test_the_budget_ends_the_reasoning_and_then_the_grammar_begins(client, tiny_model):
    prompt, params = [5, START, 9], MARKERS | {"thinking_budget": 4}
    thought = [*reference_greedy(tiny_model, prompt, 4), END]
    answer = generate(client, prompt, "Qwen3ThinkingBudgetLogitProcessor", params)
    assert answer.token_ids == thought + reference_greedy(tiny_model, prompt + thought, 7)
    answer = generate(client, prompt, "thinking_budget", params, Grammar(kind="regex", source="", after_token_id=END))
    assert answer.token_ids == thought + [EOS_ID] * 7


@pytest.mark.parametrize(
    ("prompt", "budget", "output", "is_forced"),
    [
        ([7], 2, [START, 7], False),
        ([7], 2, [START, 7, 7], True),
        ([7], 2, [START, END, 7], False),
        ([7], 2, [7, 7], False),
        ([7], 0, [7, START], True),
        ([START], 0, [], True),
        ([START], 0, [END], False),
        ([START, END, 7], 1, [7], False),
        ([START, END, START, 7], 1, [7], True),
    ],
)
def test_only_open_reasoning_is_cut_short(prompt, budget, output, is_forced):
    added = {"<think>": START, "</think>": END}
    context = ProcessorContext(vocab_size=VOCAB_SIZE, eos_token_ids=[], added_token_ids=added, prompt_ids=prompt)
    logits = -torch.arange(VOCAB_SIZE).float()
    ThinkingBudget({"thinking_budget": budget}, context)(logits, output)
    assert logits.argmax() == (END if is_forced else 0)


@pytest.mark.gpu
def test_the_built_in_ones_never_wait_for_the_gpu():
    context = ProcessorContext(vocab_size=VOCAB_SIZE, eos_token_ids=[], added_token_ids={}, prompt_ids=[START])
    logits = -torch.arange(VOCAB_SIZE, device="cuda").float().repeat(2, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        DisallowedTokens({"token_ids": [0, 1]}, context)(logits[0], [])
        ThinkingBudget(MARKERS | {"thinking_budget": 0}, context)(logits[1], [])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.argmax(1).tolist() == [2, END]


@pytest.mark.parametrize(
    ("name", "params", "field", "cause"),
    [
        ("disallowed_tokens", {"token_ids": [VOCAB_SIZE]}, "custom_params", "token_ids: 512 is outside"),
        ("disallowed_tokens", {"token_ids": [-7]}, "custom_params", "token_ids: -7 is outside"),
        ("disallowed_tokens", {"token_ids": ["a"]}, "custom_params", "token_ids"),
        ("disallowed_tokens", {"token_ids": list(range(VOCAB_SIZE))}, "custom_params", "no token to choose"),
        ("disallowed_tokens", {}, "custom_params", "token_ids"),
        ("thinking_budget", {"thinking_budget": 3}, "custom_params", "no token <think>"),
        ("thinking_budget", MARKERS | {"thinking_budget": -1}, "custom_params", "thinking_budget"),
        ("thinking_budget", MARKERS | {"thinking_budget": 1, "end_token_id": 512}, "custom_params", "end_token_id"),
        ("count_on", {}, "custom_params", "KeyError('step')"),
        ("count_on", {"step": 600}, "custom_params", "step: 609 is outside"),
        ("os:system", {}, "custom_logit_processor", "count_on, disallowed_tokens"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, name, params, field, cause):
    finish = generate(client, [5, 9], name, params).finish
    assert (finish.status_code, finish.message.partition(":")[0]) == (400, field)
    assert cause in finish.message


@pytest.mark.parametrize(
    ("entry_point", "cause"),
    [
        ("absent = counting:Absent", "cannot load"),
        ("plain = builtins:dict", "not a subclass"),
        ("thinking_budget = counting:CountOn", "name of another"),
    ],
)
def test_a_broken_package_stops_the_start(tmp_path, monkeypatch, entry_point, cause):
    monkeypatch.syspath_prepend(install(tmp_path, entry_point))
    with pytest.raises(StartupError, match=cause):
        installed_processors()
