"""Each family under the real scheduler, against transformers on the same weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from in_process_handoff import hand_off
from logit_rig import LogitRig, assert_as_exact_as_transformers, transformers_logits, worst_error
from quantized_models import edit_checkpoint, load, start, with_weights
from splitserve.errors import StartupError
from splitserve.models.foreign import ForeignDecoder
from splitserve_kernels.quantized_linear_twin import round_rows
from tiny_adapters import peft_logits, write_adapter
from tiny_families import FOREIGN, OWN, write_family
from tiny_models import distinct_ids, write_tiny_model

SMALL = {"chunked_prefill_size": 24, "max_total_tokens": 128, "page_size": 4, "swa_full_tokens_ratio": 0.75}
PROMPTS = [distinct_ids(30) + distinct_ids(length, start=length) for length in (3, 11, 1, 20)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_matches(model_path, prompts, answers, device="cpu"):
    expected = transformers_logits(model_path, prompts, answers, device=device)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-4
    assert [answer.token_ids for answer in answers] == [logits.argmax(1).tolist() for logits in expected]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OWN | FOREIGN)
def test_a_family_matches_in_a_mixed_batch_and_across_a_handoff(name, device, family_folder):
    model_path = family_folder(name)
    rig = LogitRig(model_path, device=device, **SMALL)
    answers = rig.generate(PROMPTS, 45)
    assert_matches(model_path, PROMPTS, answers, device)
    assert any(answer.num_cached_tokens for answer in answers)
    assert any(answer.num_preemptions for answer in answers)

    prompt = distinct_ids(43, start=9)
    token_ids, cached_tokens = hand_off(model_path, prompt, 6, device=device, **SMALL)
    assert (token_ids, cached_tokens.peer) == (rig.generate([prompt], 6)[0].token_ids, 43)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "phi3", "cohere2"])
def test_bfloat16_is_as_exact_as_in_transformers(name, device, family_folder):
    rig = LogitRig(family_folder(name), device=device, dtype="bfloat16", **SMALL)
    assert_as_exact_as_transformers(rig, family_folder(name), PROMPTS[:2], rig.generate(PROMPTS[:2], 8))


@pytest.mark.hub
def test_the_real_gpt2_matches():
    model_path = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])
    prompts = [[464, 46371, 28356, 2630, 287, 465, 2604, 25], distinct_ids(40)]
    assert_matches(model_path, prompts, LogitRig(model_path, device="cpu", **SMALL).generate(prompts, 6))


def test_a_short_context_takes_longropes_short_factors_and_is_another_model(family_folder):
    model_path, prompts = family_folder("phi3"), [distinct_ids(12)]
    assert_matches(model_path, prompts, LogitRig(model_path, device="cpu", context_length=24).generate(prompts, 8))
    assert load(model_path, context_length=24)[1] != load(model_path)[1]


def test_gemma_3_refuses_float16(family_folder):
    with pytest.raises(StartupError, match="overflow float16"):
        load(family_folder("gemma3"), dtype="float16")


def test_gemma_3_with_a_vision_tower_serves_text(family_folder, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(family_folder("gemma3"))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=sizes, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    answers = LogitRig(str(tmp_path), device="cpu", **SMALL).generate(PROMPTS[:1], 4)
    assert_matches(family_folder("gemma3"), PROMPTS[:1], answers)


def test_deepseek_in_block_fp8_matches_its_dequantized_copy_and_skips_its_draft_layer(family_folder, tmp_path):
    def quantize(tensors, keeps_codes):
        for name in [name for name in tensors if "_proj" in name]:
            blocks = [torch.split(rows, 16, dim=1) for rows in tensors[name].split(16)]
            scales = torch.tensor([[round_rows(block.reshape(1, -1))[1] for block in row] for row in blocks])
            height, width = tensors[name].shape
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:height, :width]
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scales} if keeps_codes else {name: codes.float() * spread}
        if keeps_codes:
            tensors["model.layers.2.enorm.weight"] = torch.ones(64)

    stored, plain = (shutil.copytree(family_folder("deepseek-v3"), tmp_path / name) for name in ("fp8", "plain"))
    edit_checkpoint(stored, lambda tensors: quantize(tensors, True), quant_method="fp8", weight_block_size=[16, 16])
    edit_checkpoint(plain, lambda tensors: quantize(tensors, False))
    assert_matches(plain, PROMPTS[:1], LogitRig(str(stored), device="cpu", **SMALL).generate(PROMPTS[:1], 6))


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gemma2", "deepseek-v2"])
def test_int8_at_load_matches_transformers_on_weights_rounded_alike(name, family_folder, tmp_path):
    """Not on the unrounded ones, with which a token may choose other experts."""

    def round_weights(tensors):
        for key, weight in tensors.items():
            if re.search(r"((?<!kv_b)_proj|_mqa|\.w\d|c_attn|c_fc)\.weight$", key):
                scales = weight.abs().amax(0 if name == "gpt2" else 1, keepdim=True) / 127.5
                tensors[key] = (weight * (1 / scales)).round().clamp(-128, 127) * scales

    rounded = edit_checkpoint(shutil.copytree(family_folder(name), tmp_path / "rounded"), round_weights)
    rig = LogitRig(family_folder(name), device="cpu", torchao_config="int8wo", **SMALL)
    assert_matches(rounded, PROMPTS[:1], rig.generate(PROMPTS[:1], 3))


def test_experts_that_are_quantized_unalike_are_refused_at_the_start(family_folder, tmp_path):
    def quantize_one(tensors):
        name = "model.layers.1.mlp.experts.2.up_proj.weight"
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(2, 4)}

    folder = shutil.copytree(family_folder("qwen3-moe"), tmp_path / "model")
    with pytest.raises(StartupError, match="quantized alike"):
        load(edit_checkpoint(folder, quantize_one, quant_method="fp8", weight_block_size=[16, 16]))


@pytest.mark.parametrize("name", ["gemma3", "qwen3-moe"])
def test_an_adapter_matches_peft(name, family_folder, tmp_path):
    adapter = write_adapter(family_folder(name), tmp_path, target_modules=["q_proj", "v_proj", "o_proj"])
    rig = LogitRig(family_folder(name), device="cpu", lora_paths=[adapter], **SMALL)
    (answer,) = rig.generate(PROMPTS[:1], 3, [{"adapter": rig.digests[adapter]}])
    assert (
        worst_error([answer.logits], [peft_logits(family_folder(name), adapter, PROMPTS[0], answer.token_ids)]) < 1e-4
    )


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "mixtral", "cohere2"])
def test_new_weights_take_effect(name, family_folder, tmp_path):
    other, started = write_family(tmp_path, name, seed=1), start(family_folder(name))
    started.weights.stage_from_disk(other)(started.model)
    ours, fresh = started.runner.forward.model, load(other)[0]
    for mine, theirs in zip(*([*each.parameters(), *each.buffers()] for each in (ours, fresh)), strict=True):
        assert torch.equal(mine, theirs)


@pytest.mark.parametrize(
    ("stem", "reason"),
    [
        ("Mamba", "all its state"),
        ("GptOss", "to experts"),
        ("Bloom", "all its state"),
        ("Lfm2", "convolution"),
        ("Moshi", "a window of 10, and its code of 0"),
    ],
)
def test_what_transformers_cannot_run_on_our_cache_is_refused_before_its_weights(stem, reason, tmp_path):
    settings = {"Lfm2": {"layer_types": ["conv", "full_attention"]}, "Moshi": {"sliding_window": 10}}.get(stem, {})
    config = getattr(transformers, f"{stem}Config")(
        architectures=[f"{stem}ForCausalLM"], num_hidden_layers=2, **settings
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"{stem}ForCausalLM is not one of our families.*{reason}"):
        load(tmp_path)


def test_an_older_foreign_checkpoint_may_hold_its_masks(family_folder, tmp_path):
    mask = {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 8, 8).tril().bool()}
    model_path = with_weights(family_folder("gpt-neox"), tmp_path / "model", mask)
    assert_matches(model_path, PROMPTS[:1], LogitRig(model_path, device="cpu", **SMALL).generate(PROMPTS[:1], 2))


def test_a_foreign_model_whose_tokens_mix_elsewhere_is_refused(family_folder):
    model = load(family_folder("granite"))[0]
    assert isinstance(model, ForeignDecoder)
    model.layers[0].mlp.register_forward_hook(lambda module, inputs, outputs: outputs.cumsum(1))
    with pytest.raises(StartupError, match="outside of attention"):
        model.check_loaded()


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"enable_lora": True}], ids=str)
def test_a_foreign_model_refuses_what_needs_our_linear_layers(settings, family_folder):
    with pytest.raises(StartupError, match="no layer"):
        LogitRig(family_folder("granite"), device="cpu", **settings)


def test_llama_ignores_a_stray_window_as_transformers_does(tmp_path):
    model_path = write_tiny_model(tmp_path)
    config = Path(model_path, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 4}))
    assert not start(model_path).runner.capacity.groups[0].kind.window
