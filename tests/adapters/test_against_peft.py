"""The scheduler and the runner in this process, against the logits of the `peft` library."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from logit_rig import LogitRig, worst_error
from quantized_models import dequantized_by_torchao
from splitserve.errors import StartupError
from splitserve.protocol.requests import Inspection
from tiny_adapters import peft_logits, peft_model, write_adapter
from tiny_families import write_family, write_t5
from tiny_models import distinct_ids, write_tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FACTOR = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"


def rig_for(model_path, adapters, device="cpu", **settings):
    sizes = {"chunked_prefill_size": 64, "max_total_tokens": 1024}
    return LogitRig(model_path, device=device, lora_paths=adapters, **sizes | settings)


def error_in_a_mixed_batch(rig, model_path, adapters):
    names = [*adapters, None, *adapters]
    prompts = [distinct_ids(3 + 23 * (index % 4), index) for index in range(len(names))]
    answers = rig.generate(prompts, 5, [{"adapter": rig.digests.get(name, "")} for name in names])
    expected = [
        peft_logits(model_path, adapters.get(name), prompt, answer.token_ids)
        for name, prompt, answer in zip(names, prompts, answers, strict=True)
    ]
    return worst_error([answer.logits.cpu() for answer in answers], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_of_different_ranks_and_targets_share_a_batch_and_take_turns_in_the_slots(
    tiny_model, adapters, device
):
    rig = rig_for(tiny_model, adapters, device, max_loras_per_batch=3)
    assert error_in_a_mixed_batch(rig, tiny_model, adapters) < 1e-4
    assert bool(rig.scheduler.counters.num_graph_steps) == (device == "cuda")


@pytest.mark.gpu
def test_adapters_of_low_ranks_alone_get_slots_of_one_block(tiny_model, adapters):
    low = {name: adapters[name] for name in ("small", "stabilised")}
    assert error_in_a_mixed_batch(rig_for(tiny_model, low, "cuda"), tiny_model, low) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_work_in_bfloat16(tiny_model, adapters, device):
    assert error_in_a_mixed_batch(rig_for(tiny_model, adapters, device, dtype="bfloat16"), tiny_model, adapters) < 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_work_on_quantized_weights(tiny_model, adapters, tmp_path, device):
    dequantized = dequantized_by_torchao(tiny_model, tmp_path / "model", "int8wo", device=device)
    rig = rig_for(tiny_model, adapters, device, torchao_config="int8wo")
    assert error_in_a_mixed_batch(rig, dequantized, adapters) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("write_model", "usual_targets"),
    [
        pytest.param(write_t5, ["q", "v"], id="T5"),
        pytest.param(functools.partial(write_t5, feed_forward_proj="gated-gelu"), ["wi_1", "k"], id="Flan-T5"),
        pytest.param(functools.partial(write_family, name="gpt2"), ["c_attn"], id="GPT-2"),
    ],
)
def test_families_with_other_names_take_adapters(write_model, usual_targets, tmp_path, device):
    model_path = write_model(tmp_path / "model")
    patterns = {"alpha_pattern": {r"^(encoder\.block|transformer\.h)\.1\..*": 20}}
    adapters = {
        "usual": write_adapter(model_path, tmp_path / "usual", target_modules=usual_targets, **patterns),
        "whole": write_adapter(model_path, tmp_path / "whole", 1, r=20, target_modules="all-linear"),
    }
    rig = rig_for(model_path, adapters, device, chunked_prefill_size=32)
    # T5 does not scale its scores, which magnifies rounding: here peft's own float32 is 4e-5 off its float64.
    limit = 4e-4 if write_model is write_t5 else 1e-4
    for _ in ("computed", "cached"):
        assert error_in_a_mixed_batch(rig, model_path, adapters) < limit
    assert rig.scheduler.counters.num_cached_tokens


def test_a_prompts_logprobs_are_the_adapters(tiny_model, adapters):
    rig, prompt = rig_for(tiny_model, adapters), distinct_ids(70)
    fields = {"adapter": rig.digests["wide"], "inspection": Inspection(prompt_position=1)}
    (answer,) = rig.generate([prompt], 1, [fields])
    with torch.inference_mode():
        logprobs = peft_model(tiny_model, adapters["wide"])(torch.tensor([prompt])).logits[0].log_softmax(1)
    assert answer.records["logprob"][:69] == pytest.approx(logprobs[range(69), prompt[1:]].numpy(), abs=1e-3)


def configured(**settings):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return edit


def with_tensors(changes):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)

    return edit


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (configured(peft_type="IA3"), "peft_type .* is 'IA3'"),
        (configured(use_dora=True), "sets use_dora"),
        (configured(modules_to_save=["lm_head"]), "sets modules_to_save"),
        (configured(init_lora_weights="pissa"), "began as 'pissa'"),
        (configured(lora_alpha="much"), "lora_alpha"),
        (configured(alpha_pattern={"(": 1}), "not a regular expression"),
        (with_tensors({FACTOR.format("B"): None}), "lacks a lora_A and a lora_B"),
        (with_tensors({FACTOR.format("A"): torch.full((4, 64), torch.inf)}), "not finite"),
        (with_tensors({FACTOR.format("A"): torch.ones(4)}), "not a matrix"),
        (with_tensors({FACTOR.format("A"): torch.ones(4, 48)}), r"another model: .* is \[32, 48\], not \[32, 64\]"),
        (with_tensors({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}), "has the tensor .*lm_head"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "pickled weights are never loaded"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"short"), "cannot read"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused_with_the_reason(tiny_model, adapters, tmp_path, edit, reason):
    edit(shutil.copytree(adapters["small"], tmp_path / "copy"))
    with pytest.raises(StartupError, match=reason):
        rig_for(tiny_model, [str(tmp_path / "copy")])


def test_an_adapter_beyond_the_flags_or_the_model_is_refused(tiny_model, adapters, tmp_path):
    with pytest.raises(StartupError, match="has rank 24, and --max-lora-rank is 16"):
        rig_for(tiny_model, adapters, max_lora_rank=16)
    with pytest.raises(StartupError, match="adapts up_proj, and --lora-target-modules is k_proj q_proj v_proj"):
        rig_for(tiny_model, [adapters["stabilised"]], lora_target_modules=["qkv_proj"])
    deeper = write_adapter(write_tiny_model(tmp_path / "model", num_hidden_layers=3), tmp_path / "adapter")
    with pytest.raises(StartupError, match=r"this one has no layers\.2\.self_attn\.v_proj"):
        rig_for(tiny_model, [deeper])
