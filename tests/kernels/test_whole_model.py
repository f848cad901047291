import dataclasses

import pytest

from logit_rig import LogitRig, transformers_logits, worst_error
from quantized_models import with_kv_scales
from splitserve_kernels.suite import torch_suite, triton_suite
from tiny_adapters import ALL_LINEAR, peft_logits, write_adapter
from tiny_families import t5_logits, write_family, write_t5
from tiny_models import distinct_ids, write_tiny_model


def test_the_kernels_together_match_transformers(tmp_path):
    model_path = write_tiny_model(tmp_path, "qwen3")
    kernels = dataclasses.replace(triton_suite(), warm_up_sizes=())
    rig = LogitRig(model_path, kernels, chunked_prefill_size=20, max_total_tokens=256)
    prompts = [distinct_ids(26), distinct_ids(19), [7]]
    answers = rig.generate(prompts, 3)
    expected = transformers_logits(model_path, prompts, answers, device=rig.device)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-4


SMALLER = {
    "gemma2": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "deepseek-v3": {"n_routed_experts": 6, "num_experts_per_tok": 2},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of lanes beyond the last token, which see nothing of a window
@pytest.mark.parametrize("name", SMALLER)
def test_the_kernels_of_other_families_together_match_transformers(name, tmp_path):
    model_path = write_family(tmp_path, name, num_attention_heads=1, num_key_value_heads=1, **SMALLER[name])
    rig = LogitRig(model_path, dataclasses.replace(triton_suite(), warm_up_sizes=()), max_total_tokens=64)
    answers = rig.generate([distinct_ids(13)], 2)
    expected = transformers_logits(model_path, [distinct_ids(13)], answers, device=rig.device)
    assert worst_error([answers[0].logits], expected) < 1e-4


def test_the_kernels_of_an_encoder_and_a_decoder_together_match_transformers(tmp_path):
    model_path, prompts = write_t5(tmp_path, num_layers=1, num_decoder_layers=1), [distinct_ids(5), [7]]
    rig = LogitRig(model_path, dataclasses.replace(triton_suite(), warm_up_sizes=()), max_total_tokens=64)
    answers = rig.generate(prompts, 2)
    assert worst_error([answer.logits.cpu() for answer in answers], t5_logits(model_path, prompts, answers)) < 1e-4


def test_the_kernels_together_match_peft(tmp_path):
    model_path = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    adapter = write_adapter(model_path, tmp_path / "adapter", target_modules=ALL_LINEAR)
    kernels = dataclasses.replace(triton_suite(), warm_up_sizes=())
    rig = LogitRig(model_path, kernels, max_total_tokens=256, lora_paths=[adapter], max_loras_per_batch=1)
    prompts = [distinct_ids(9), distinct_ids(5, 1)]
    answers = rig.generate(prompts, 2, [{}, {"adapter": rig.digests[adapter]}])
    expected = map(peft_logits, [model_path] * 2, [None, adapter], prompts, [answer.token_ids for answer in answers])
    assert worst_error([answer.logits.cpu() for answer in answers], list(expected)) < 1e-4


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3"])
def test_the_kernels_treat_a_checkpoints_kv_scales_as_the_twins_do(kv_cache_dtype, tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen2", num_hidden_layers=1)
    model_path, logits = with_kv_scales(source, tmp_path / "scaled", [(0.023, 0.004)]), []
    for kernels in (dataclasses.replace(triton_suite(), warm_up_sizes=()), torch_suite()):
        rig = LogitRig(model_path, kernels, chunked_prefill_size=20, max_total_tokens=64, kv_cache_dtype=kv_cache_dtype)
        logits.append([answer.logits for answer in rig.generate([distinct_ids(26)], 2)])
    assert worst_error(*logits) < 2e-3
