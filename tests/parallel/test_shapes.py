"""Every way of dividing a model gives the ids of a single process."""

import pytest

from shape_exam import GREEDY, QUESTIONS, assert_shape_changes_nothing, logprobs_of, plain_replies
from small_engines import small_engine
from splitserve.errors import StartupError
from splitserve.runner.two_batches import find_cut
from tiny_adapters import peft_logits, write_adapter
from tiny_families import write_family, write_t5
from tiny_models import distinct_ids, reference_greedy

SHARED = {"enable_dp_attention": True, "dp_size": 2, "load_balance_method": "round_robin"}
HALVES = {"enable_two_batch_overlap": True}
DEEP = {"num_hidden_layers": 4}

CASES = {
    "replicated KV heads": ("llama", {"vocab_size": 515}, {"tp_size": 4}),
    "biases and a tied head": ("qwen2", {}, {"tp_size": 2, "pp_size": 2}),
    "uneven stages": ("qwen3", DEEP, {"pp_size": 3, "pp_layer_partition": (1, 2, 1)}),
    "stages without overlap": ("llama", {}, {"pp_size": 2, "disable_overlap_schedule": True}),
    "engines of two ranks": ("llama", {}, {"tp_size": 2, "dp_size": 2}),
    "fused matrices": ("phi3", {}, {"tp_size": 2}),
    "transposed matrices": ("gpt2", {}, {"tp_size": 2, "pp_size": 2}),
    "stages that lack a cache group": ("gemma2", {}, {"pp_size": 3}),
    "sliding windows": ("gemma3", {}, {"tp_size": 2}),
    "sliced experts": ("mixtral", {}, {"tp_size": 2}),
    "whole experts": ("qwen3-moe", {}, {"tp_size": 2, "ep_size": 2}),
    "latents": ("deepseek-v2", {}, {"tp_size": 2, "pp_size": 2}),
    "shared sliced experts": ("mixtral", {}, {"tp_size": 2, **SHARED}),
    "shared whole experts": ("deepseek-v3", {}, {"tp_size": 4, "ep_size": 4, **SHARED}),
    "no experts to share": ("llama", {}, {"tp_size": 2, **SHARED}),
    "two batches": ("qwen3-moe", {}, {"tp_size": 2, "ep_size": 2, **HALVES}),
    "all of them": ("deepseek-v3", {}, {"tp_size": 2, "ep_size": 2, "pp_size": 2, **SHARED, **HALVES}),
    "dummy weights": ("gpt2", {}, {"tp_size": 2, "load_format": "dummy"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_shape_changes_no_id(model_of, case):
    family, overrides, settings = CASES[case]
    replies = assert_shape_changes_nothing(model_of(family, **overrides), **settings)
    assert {reply["meta_info"]["dp_rank"] for reply in replies} == set(range(settings.get("dp_size", 1)))


def test_the_single_process_is_itself_right(model_of):
    folder, question = model_of("deepseek-v3"), QUESTIONS[0]
    assert plain_replies(folder)[0]["output_ids"] == reference_greedy(folder, question["input_ids"], 10)


@pytest.mark.hub
def test_smollm2_on_three_ranks_gives_the_ids_of_transformers(real_model):
    with small_engine(real_model, tp_size=3, dtype="float32") as engine:
        prompt_ids = [504, 3575, 282, 4649, 314]
        reply = engine.generate(input_ids=prompt_ids, sampling_params=GREEDY)
    assert reply["output_ids"] == reference_greedy(real_model, prompt_ids, 10)
    assert "Paris" in reply["text"]


@pytest.mark.parametrize(
    ("token_starts", "threshold", "cut"),
    [
        ([0, 1], 0.48, 0),
        ([0, 1, 2, 3], 0.48, 1),
        ([0, 100], 0.48, 50),
        ([0, 100], 0, 0),
        ([0, 1, 40, 100], 0.48, 50),
        ([0, 1, 40, 100], 0.3, 40),
        ([0, 4, 11], 0.48, 4),
    ],
)
def test_a_step_is_halved_between_requests_unless_that_is_too_uneven(token_starts, threshold, cut):
    assert find_cut(token_starts, threshold) == cut


@pytest.mark.parametrize("shape", [{"tp_size": 3}, {"pp_size": 3}], ids=str)
def test_an_encoder_decoder_is_divided_with_its_adapter(shape, tmp_path):
    folder = write_t5(tmp_path / "model")
    adapter = write_adapter(folder, tmp_path / "adapter", target_modules="all-linear")
    prompts, names = [distinct_ids(30), distinct_ids(7, 3), distinct_ids(30)], [None, "tuned", "tuned"]
    with small_engine(folder, lora_paths={"tuned": adapter}, chunked_prefill_size=24, **shape) as engine:
        replies = engine.generate(input_ids=prompts, sampling_params=GREEDY, lora_path=names, return_logprob=True)
    for prompt, name, reply in zip(prompts, names, replies, strict=True):
        expected = peft_logits(folder, name and adapter, prompt, reply["output_ids"]).log_softmax(1).max(1)
        assert reply["output_ids"] == expected.indices.tolist()
        assert logprobs_of(reply) == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (
            "llama",
            {"tp_size": 3},
            "--tp-size 3 does not divide this model's 4 attention heads and 2 KV heads; these sizes do: 1, 2, 4$",
        ),
        (
            "qwen3-moe",
            {"tp_size": 4, "ep_size": 4},
            "--tp-size 4 does not divide this model's 6 experts; these sizes do: 1, 2$",
        ),
        ("llama", {"pp_size": 3}, "--pp-size 3 is more than this model's layers; sizes up to 2 do"),
        ("llama", {"pp_size": 2, "pp_layer_partition": (2, 1)}, "adds up to 3, and this model has 2 layers"),
        ("llama", {"tp_size": 2, "ep_size": 2}, "--ep-size cannot go with a model without experts"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused_with_those_that_do(model_of, family, settings, message):
    with pytest.raises(StartupError, match=message):
        small_engine(model_of(family), **settings)


def test_a_model_of_no_family_is_not_divided(tmp_path):
    with pytest.raises(StartupError, match="runs through transformers: its layers cannot be divided; use --dp-size"):
        small_engine(write_family(tmp_path, "granite"), tp_size=2)
