"""Tiny GGUF files, written by llama.cpp's own package, beside a dequantized copy in safetensors."""

import itertools
import json
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quantized_models import with_weights
from tiny_models import CHAT_TEMPLATE, tiny_tokenizer

# The package cannot make these, so their blocks are random: where the 16-bit scales lie, and a value that suits them.
RANDOM_BLOCKS = {"Q4_K": {0: 4e-4, 2: 3e-3}, "Q5_K": {0: 2e-4, 2: 3e-3}, "Q6_K": {208: 6e-5}}


def byte_level_vocabulary():
    model = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    values = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [3] * 3 + [1] * (len(tokens) - 3)}
    values |= {"merges": [" ".join(pair) for pair in model["merges"]], "eos_token_id": 2, "bos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": CHAT_TEMPLATE
    }


def stored_as(type_name, weight):
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in RANDOM_BLOCKS:
        return gguf.quantize(weight, kind), kind
    random, (num_values, num_bytes) = np.random.default_rng(weight.view(np.uint32)[0]), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(weight.size // num_values, num_bytes), dtype=np.uint8)
    for start, scale in RANDOM_BLOCKS[type_name].items():
        blocks[:, start : start + 2] = (scale * random.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16).view("u1")
    return blocks.reshape(len(weight), -1), kind


def write_gguf(source, path, types=("Q8_0",), edit=lambda metadata, tensors: None, **writer_options):
    """The matrices of the checkpoint at `source` take `types` in turn. Returns the folder of the dequantized copy."""
    config = transformers.AutoConfig.from_pretrained(source)
    family, head_dim = config.model_type, getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    tensors, dequantized, turns = {}, {}, itertools.cycle(types)
    for name, weight in sorted(load_file(Path(source, "model.safetensors")).items()):
        data, kind = stored_as(next(turns) if weight.dim() == 2 else "F32", weight.numpy())
        dequantized[name] = torch.tensor(gguf.dequantize(data, kind))
        if family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):  # as convert_hf_to_gguf.py does
            data = data.reshape(-1, 2, head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = data, kind
    rope, keys = config.rope_parameters, gguf.Keys
    settings = {
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Attention.KEY_LENGTH: head_dim,
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = stored_as("F32", (unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    elif rope["rope_type"] != "default":
        settings |= {keys.Rope.SCALING_TYPE: rope["rope_type"], keys.Rope.SCALING_FACTOR: rope["factor"]}
        settings[keys.Rope.SCALING_ORIG_CTX_LEN] = rope.get("original_max_position_embeddings", 0)
    metadata = {key.format(arch=family): value for key, value in settings.items()} | byte_level_vocabulary()
    metadata["general.architecture"] = family
    edit(metadata, tensors)
    write_file(path, metadata, tensors, **writer_options)
    return with_weights(source, path.with_suffix(".dequantized"), dequantized)


def write_file(path, metadata, tensors, **writer_options):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **writer_options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
