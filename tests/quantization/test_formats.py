"""Each format under the real scheduler, against transformers on weights that the format's own library dequantized."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from logit_rig import worst_error
from quantized_models import (
    assert_matches,
    dequantized_by_torchao,
    edit_checkpoint,
    load,
    rig_for,
    with_weights,
    write_compressed,
)
from splitserve.errors import StartupError
from splitserve.layers.quantized import first_rows, quantized_views
from tiny_models import write_tiny_model

WRITTEN = Path(__file__).with_name("written")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("config", ["int8wo", "int4wo-32", "int4wo-64", "fp8wo", "fp8dq-per_tensor"])
def test_quantizing_while_loading_matches_torchao(config, source, device, tmp_path):
    dequantized = dequantized_by_torchao(source, tmp_path / "copy", config, device=device)
    assert_matches(source, dequantized, device, torchao_config=config)


def test_fp8_while_loading_matches_torchao_for_odd_sizes(device, tmp_path):
    sizes = {"hidden_size": 66, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 101}
    source = write_tiny_model(tmp_path / "source", attention_bias=True, mlp_bias=True, **sizes)
    assert_matches(source, dequantized_by_torchao(source, tmp_path / "copy", "fp8wo"), device, quantization="fp8")


def test_a_short_last_group_of_int4_is_rounded_like_a_whole_one(source, tmp_path):
    by_64 = load_file(Path(dequantized_by_torchao(source, tmp_path / "copy", "int4wo-64"), "model.safetensors"))
    by_128 = quantized_views(load(source, torchao_config="int4wo-128")[0])["layers.0.mlp.down_proj.weight"]
    torch.testing.assert_close(first_rows(by_128, 128)[:, 128:], by_64[f"{DOWN}.weight"][:, 128:])


FP8, DYNAMIC = {"type": "float", "num_bits": 8}, {"strategy": "token", "dynamic": True}
COMPRESSED = {
    "fp8 by row": (FP8 | {"strategy": "channel"}, "float-quantized", FP8 | DYNAMIC),
    "fp8 by tensor": (FP8 | {"strategy": "tensor"}, "float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by block": (FP8 | {"strategy": "block", "block_structure": [32, 64]}, "float-quantized"),
    "int8": ({"num_bits": 8, "strategy": "channel"}, "int-quantized", DYNAMIC),
    "int8 packed": ({"num_bits": 8, "strategy": "channel"}, "pack-quantized"),
    "int4": ({"num_bits": 4, "strategy": "group", "group_size": 64}, "pack-quantized"),
    "int4 with zeros": ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, "pack-quantized"),
    "some layers left out": (FP8 | {"strategy": "channel"}, "float-quantized", None, ["re:.*(k|up|o)_proj"]),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_match_their_library(name, source, device, tmp_path):
    assert_matches(*write_compressed(source, tmp_path, *COMPRESSED[name]), device)


def test_fp8_blocks_match_transformers_own_quantizer(device, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    source = write_tiny_model(tmp_path / "source", "qwen3", hidden_size=128, intermediate_size=256)
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    owner, dequantized = SimpleNamespace(quantization_config=config), {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors.update(Fp8Quantize(owner).convert({name: [tensors[name]]}))
            dequantized[name] = Fp8Dequantize(owner)._dequantize_one(
                tensors[name], tensors[f"{name}_scale_inv"], output_dtype=torch.float32
            )

    folder = edit_checkpoint(
        shutil.copytree(source, tmp_path / "fp8"), quantize, **json.loads(config.to_json_string(False))
    )
    assert_matches(folder, with_weights(source, tmp_path / "copy", dequantized), device)


def assert_matches_expected_logits(folder, device):
    expected = load_file(Path(folder, "expected.safetensors"))
    prompts = [expected["prompt"][:length].tolist() for length in (1, 9, 32)]
    answers = rig_for(folder, device).generate(prompts, 1)
    assert worst_error([answer.logits.cpu() for answer in answers], [expected["logits"][[0, 8, 31]]]) < 1e-4


@pytest.mark.parametrize("name", ["awq", "gptq-2", "gptq-4", "gptq-8"])
def test_awq_and_gptq_match_the_tool_that_wrote_them(name, device):
    assert_matches_expected_logits(WRITTEN / name, device)


def test_gptq_with_channels_out_of_order_gives_the_same_logits(device, tmp_path):
    """Shuffling the embedding's channels, and with them all that read or write those, changes no logit."""
    by_eights = torch.randperm(8, generator=torch.Generator().manual_seed(1))
    channels = (8 * by_eights[:, None] + torch.arange(8)).flatten()

    def shuffle(tensors):
        for name, tensor in tensors.items():
            layer, kind = name.split(".")[-2:]
            if layer in ("o_proj", "down_proj"):
                tensors[name] = tensor if kind == "g_idx" else tensor[..., by_eights if kind == "qzeros" else channels]
            elif kind in ("qweight", "g_idx", "weight"):
                tensors[name] = tensor[by_eights] if kind == "qweight" else tensor[..., channels]

    folder = edit_checkpoint(shutil.copytree(WRITTEN / "gptq-4", tmp_path / "model"), shuffle, desc_act=True)
    assert quantized_views(load(folder)[0])["layers.0.mlp.up_proj.weight"].order is not None
    assert_matches_expected_logits(folder, device)


def test_gptq_v2_zero_points_and_autogptqs_empty_biases_are_understood(tmp_path):
    def convert(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] += 0x01010101
        tensors[f"{DOWN}.bias"] = torch.zeros(64)

    folder = shutil.copytree(WRITTEN / "gptq-8", tmp_path / "model")
    assert_matches_expected_logits(edit_checkpoint(folder, convert, checkpoint_format="gptq_v2"), "cpu")


def changing(kind, change):
    return {"edit": lambda tensors: tensors.update({f"{DOWN}.{kind}": change(tensors.get(f"{DOWN}.{kind}"))})}


DAMAGE = {
    "quant_method 'bitsandbytes'; supported are: fp8": {"quant_method": "bitsandbytes"},
    "GPTQ bits 3": {"bits": 3},
    "checkpoint_format 'marlin'": {"checkpoint_format": "marlin"},
    "AWQ version 'gemv'": {"quant_method": "awq", "version": "GEMV"},
    "quantization_config of config.json is not valid": {"group_size": "large"},
    "weight type 'float4'": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"format": "pack-quantized", "weights": {"type": "float", "num_bits": 4}}},
    },
    "transform_config": {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
    r"q_proj.qweight is \[8, 64\], but config.json implies \[64, 8\]": {"quant_method": "awq"},
    "lacks the tensor layers.0.mlp.down_proj.qzeros": {"edit": lambda tensors: tensors.pop(f"{DOWN}.qzeros")},
    "down_proj has weights or scales that are not finite": changing("scales", lambda scales: scales / 0),
    "qweight holds torch.float32": changing("qweight", torch.Tensor.float),
    "has 9 words a row": changing("qweight", lambda words: words[:9]),
    "g_idx does not give each group 32 channels": changing("g_idx", torch.zeros_like),
    "down_proj.bias, for which config.json leaves no place": changing("bias", lambda _: torch.ones(64)),
    "groups of 16; supported are multiples of 32": {
        "edit": lambda tensors: tensors.update(
            {name: tensors[name].repeat_interleave(2, 0) for name in (f"{DOWN}.scales", f"{DOWN}.qzeros")}
        )
    },
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_format_that_does_not_fit_is_refused_with_the_reason(message, tmp_path):
    folder = edit_checkpoint(shutil.copytree(WRITTEN / "gptq-4", tmp_path / "model"), **DAMAGE[message])
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_fp8_weights_are_never_read_without_their_scales(source, tmp_path):
    edit = changing("weight", lambda weight: weight.to(torch.float8_e4m3fn))
    with pytest.raises(StartupError, match=r"holds torch\.float8_e4m3fn, and not floats of 16 bits or more"):
        load(edit_checkpoint(shutil.copytree(source, tmp_path / "model"), **edit))


def test_flags_must_agree_with_the_checkpoint(source):
    assert load(WRITTEN / "awq", quantization="awq_marlin")[1] == load(WRITTEN / "awq")[1]
    for model_path, settings, message in [
        (source, {"quantization": "awq"}, "needs a checkpoint in that format"),
        (WRITTEN / "awq", {"quantization": "fp8"}, "already quantized, as awq; leave --quantization fp8 out"),
        (WRITTEN / "awq", {"torchao_config": "int8wo"}, "leave --torchao-config out"),
        (WRITTEN / "awq", {"load_format": "dummy"}, "cannot make up awq weights"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(model_path, **settings)
