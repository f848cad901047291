"""The config.json that a GGUF file's metadata amounts to."""

import array
from typing import Any

from splitserve.errors import StartupError
from splitserve.loading.gguf.header import Header
from splitserve.loading.gguf.tokenizer import end_token_ids

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ROPE_FACTORS = "rope_freqs.weight"  # how llama.cpp stores Llama 3's scaling
YARN_SETTINGS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def model_settings(header: Header) -> dict[str, Any]:
    family, tensors = header.metadata.get("general.architecture"), header.tensors
    if family not in ARCHITECTURES:
        raise StartupError(f"the GGUF architecture {family!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    own = {key.removeprefix(f"{family}."): value for key, value in header.metadata.items()}
    if own.get("expert_count"):
        raise StartupError("mixtures of experts (expert_count) are not supported")
    num_heads = own["attention.head_count"]
    head_dim = own.get("attention.key_length") or own["embedding_length"] // num_heads
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise StartupError("models that rotate only a part of each head (rope.dimension_count) are not supported")
    settings = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": own["embedding_length"],
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": own.get("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": own["context_length"],
        "rope_parameters": {"rope_theta": own.get("rope.freq_base", 10000.0)} | _rope_scaling(own),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "bos_token_id": own.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_token_ids(header.metadata),
    }
    if factors := tensors.get(ROPE_FACTORS):
        if factors.type.name != "F32" or factors.shape != (head_dim // 2,):
            raise StartupError(f"{ROPE_FACTORS} must be {head_dim // 2} values in F32")
        settings["rope_frequency_divisors"] = array.array("f", factors.read()).tolist()
    return settings


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    scaling = own.get("rope.scaling.type", "linear")
    if scaling == "none" or (scaling == "linear" and factor == 1):
        return {"rope_type": "default"}
    if scaling != "yarn":
        return {"rope_type": scaling, "factor": factor}
    original_length = own.get("rope.scaling.original_context_length", own["context_length"])
    tuning = {name: own[f"rope.scaling.{key}"] for key, name in YARN_SETTINGS.items() if f"rope.scaling.{key}" in own}
    return {"rope_type": scaling, "factor": factor, "original_max_position_embeddings": original_length} | tuning
