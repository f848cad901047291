"""Tiny quantized checkpoints, each written by its format's own library, beside a dequantized copy."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from logit_rig import LogitRig, transformers_logits, worst_error
from splitserve.layers.quantized import quantized_views
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions, ServeOptions, from_mapping
from splitserve.runner.startup import start_runner
from tiny_models import distinct_ids


def rig_for(model_path, device, is_quantized=True, **settings):
    sizes = {"chunked_prefill_size": 32, "max_total_tokens": 256, "max_running_requests": 2}
    rig = LogitRig(str(model_path), device=device, **{"dtype": "float32"} | sizes | settings)
    assert bool(quantized_views(rig.runner.forward.model)) == is_quantized
    return rig


def assert_matches(model_path, dequantized, device, **settings):
    prompts = [distinct_ids(41), [7]]
    answers = rig_for(model_path, device, **settings).generate(prompts, 5)
    expected = transformers_logits(dequantized, prompts, answers, device=device)
    assert worst_error([answer.logits for answer in answers], expected) < 1e-4


def load(model_path, **settings):
    return Checkpoint.fetch(ModelOptions(str(model_path), **settings)).load(torch.device("cpu"))


def start(model_path, **settings):
    defaults = {"model_path": str(model_path), "device": "cpu", "max_running_requests": 2, "max_total_tokens": 64}
    options = from_mapping(ServeOptions, defaults | {"chunked_prefill_size": 16} | settings)
    return start_runner(options.model, options.runner, options.scheduler)


def edit_checkpoint(folder, edit=lambda tensors: None, **settings):
    """`settings` go into config.json's quantization_config."""
    path, config_path = Path(folder, "model.safetensors"), Path(folder, "config.json")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    if settings:
        config = json.loads(config_path.read_text())
        config["quantization_config"] = config.get("quantization_config", {}) | settings
        config_path.write_text(json.dumps(config))
    return str(folder)


def with_weights(source, folder, weights):
    """A copy of the checkpoint at `source`, in which `weights` replace its own."""
    return edit_checkpoint(shutil.copytree(source, folder), lambda tensors: tensors.update(weights))


def with_kv_scales(source, folder, scales, key_name="k_scale", value_name="v_scale"):
    added = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, pair in enumerate(scales)
        for name, scale in zip((key_name, value_name), pair, strict=True)
    }
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    return edit_checkpoint(shutil.copytree(source, folder), lambda tensors: tensors.update(added), **settings)


def dequantized_by_torchao(source, folder, torchao_config, dtype=torch.float32, device="cpu"):
    """A GPU divides by multiplying, and so rounds some ties the other way."""
    from torchao import quantization as ao

    method, _, grouping = torchao_config.partition("-")
    if method == "int4wo":
        config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(int(grouping)), ao.MappingType.ASYMMETRIC)
    elif method == "int8wo":
        config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    else:
        granularity = ao.PerTensor() if grouping == "per_tensor" else ao.PerRow()
        config = ao.Float8WeightOnlyConfig(granularity=granularity, set_inductor_config=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)
    if method.startswith("fp8"):
        model.float()  # or torchao would round each scale to 16 bits, and so choose other codes than with ours
    ao.quantize_(model, config, filter_fn=lambda _, name: name.endswith("proj"))
    weights = {name: each.dequantize() for name, each in model.named_parameters() if "proj.weight" in name}
    return with_weights(source, folder, {name: each.float().cpu() for name, each in weights.items()})


def write_compressed(source, folder, weights, format_name, input_activations=None, ignore=()):
    """Returns the folders of the checkpoint and of its dequantized copy."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=input_activations)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", *ignore])
    )
    dequantized = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            num_blocks, num_groups = (1, 1) if layer.weight_scale.dim() < 2 else layer.weight_scale.shape
            blocks = layer.weight.data.view(num_blocks, len(layer.weight) // num_blocks, num_groups, -1)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.05)
            zero = getattr(layer, "weight_zero_point", None)
            dequantized[f"{name}.weight"] = ct.fake_quantize(
                layer.weight.data, layer.weight_scale, zero, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format_name)
    compressor.compress_model(model)
    model.save_pretrained(folder / "quantized")
    compressor.update_config(str(folder / "quantized"))
    return str(folder / "quantized"), with_weights(source, folder / "dequantized", dequantized)
