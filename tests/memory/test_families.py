"""Every kind of generating model with its layers offloaded, and new weights while its memory is released."""

import pytest
import transformers

from logit_rig import LogitRig, transformers_logits, worst_error
from quantized_models import edit_checkpoint
from sleeping import shapes_left_behind, update_while_released
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions
from splitserve.runner.live_weights import LiveWeights
from tiny_families import t5_logits, write_family, write_t5
from tiny_models import distinct_ids

PROMPTS = [distinct_ids(40), distinct_ids(3, start=1)]
SIZES = {"max_total_tokens": 256, "chunked_prefill_size": 32, "max_running_requests": 2, "context_length": 64}


def rig_after_update(old, trained, folder, device, **settings):
    rig = LogitRig(old, device=device, enable_memory_saver=True, cpu_offload_gb=1, **SIZES | settings)
    model, options = rig.runner.forward.model, ModelOptions(old, **settings)
    assert not shapes_left_behind(model, rig.residence.saver)
    rig.weights = LiveWeights(model, Checkpoint.fetch(options), options, [], rig.residence.locate)
    update_while_released(rig.residence.saver, rig.weights, trained, folder)
    return rig


def old_and_new(folder, name):
    return [write_family(folder / str(seed), name, seed=seed, num_hidden_layers=3) for seed in (0, 1)]


@pytest.mark.parametrize("name", ["gemma3", "phi3", "gpt2", "mixtral", "deepseek-v3", "cohere2", "gpt-neox"])
def test_a_decoder_gives_transformers_logits(name, device, tmp_path):
    old, new = old_and_new(tmp_path, name)
    rig = rig_after_update(old, transformers.AutoModelForCausalLM.from_pretrained(new), tmp_path, device)
    prompts = PROMPTS[:1] if name == "phi3" else PROMPTS  # transformers has other frequencies for short ones
    answers = rig.generate(prompts, 3)
    expected = transformers_logits(new, prompts, answers, device=device)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-3


def test_t5_gives_transformers_logits(device, tmp_path):
    old, new = write_t5(tmp_path / "old"), write_t5(tmp_path / "new")
    edit_checkpoint(new, lambda tensors: tensors.update({name: each.flip(0) for name, each in tensors.items()}))
    rig = rig_after_update(old, transformers.AutoModelForSeq2SeqLM.from_pretrained(new), tmp_path, device)
    answers = rig.generate(PROMPTS, 3)
    assert worst_error([answer.logits.cpu() for answer in answers], t5_logits(new, PROMPTS, answers)) < 1e-3


@pytest.mark.parametrize("name", ["gpt2", "qwen3-moe"])
def test_transposed_matrices_and_experts_are_quantized_as_at_a_start(name, tmp_path):
    (old, new), quantization = old_and_new(tmp_path, name), {"torchao_config": "int8wo"}
    trained = transformers.AutoModelForCausalLM.from_pretrained(new)
    rig = rig_after_update(old, trained, tmp_path, "cpu", **quantization)
    logits = [
        [answer.logits for answer in each.generate(PROMPTS, 3)]
        for each in (rig, LogitRig(new, device="cpu", **SIZES | quantization))
    ]
    assert worst_error(*logits) < 1e-5
    stored_name, matrix = next(each for each in trained.named_parameters() if each[0].endswith("proj.weight"))
    assert rig.weights.read(stored_name, 2)[1] == pytest.approx(matrix[1].tolist(), abs=0.01)
