"""Whole models under the real scheduler, against transformers on the same weights."""

import pytest

from logit_rig import LogitRig, transformers_logits, worst_error
from tiny_models import distinct_ids, write_tiny_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "biases and odd sizes": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_size": 66, "num_attention_heads": 3}
        | {"num_key_value_heads": 1, "intermediate_size": 101},
    ),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 32}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
    "yarn rope": (
        "qwen3",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}
        | {"rope_theta": 1e4},
    ),
}


def assert_matches_transformers(model_path, prompts, answers):
    expected = transformers_logits(model_path, prompts, answers)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_under_chunking_prefix_hits_and_preemption(name, tmp_path):
    family, settings = MODELS[name]
    model_path = write_tiny_model(tmp_path, family, **settings)
    rig = LogitRig(model_path, device="cpu", chunked_prefill_size=24, max_total_tokens=200, page_size=4)
    shared = distinct_ids(30)
    prompts = [shared + distinct_ids(length, start=length) for length in (3, 11, 1, 20, 7)] + [[5]]
    answers = rig.generate(prompts, 90)

    assert_matches_transformers(model_path, prompts, answers)
    assert all(answer.token_ids == answer.logits.argmax(1).tolist() for answer in answers)
    assert any(answer.num_cached_tokens for answer in answers)
    assert any(answer.num_preemptions for answer in answers)


def test_a_seeded_answer_does_not_depend_on_its_batch_or_on_preemption(tiny_model):
    prompts = [distinct_ids(length, start=length) for length in (20, 5, 33, 12)]
    sampling = {"temperature": 1.2, "top_k": 60, "top_p": 0.95}
    alone = LogitRig(tiny_model, device="cpu", max_running_requests=1).generate(prompts, 90, **sampling)
    crowded_rig = LogitRig(tiny_model, device="cpu", chunked_prefill_size=7, max_total_tokens=160)
    crowded = crowded_rig.generate(prompts, 90, **sampling)

    assert [answer.token_ids for answer in crowded] == [answer.token_ids for answer in alone]
    assert any(answer.num_preemptions for answer in crowded)
    assert alone[0].token_ids != alone[0].logits.argmax(1).tolist()


@pytest.mark.hub
def test_a_real_checkpoint_matches(real_model):
    prompts = [[504, 44413, 23407, 3064, 281, 650, 2344, 42], distinct_ids(70)]
    answers = LogitRig(real_model, device="cpu", dtype="float32", chunked_prefill_size=32).generate(prompts, 8)
    assert_matches_transformers(real_model, prompts, answers)
