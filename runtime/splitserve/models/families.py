"""The supported model families, and how each one's config.json describes a decoder."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.layers.rotary import rotary_table
from splitserve.layers.weights import allocate
from splitserve.models.decoder import Decoder, DecoderShape


def _llama(config: PreTrainedConfig) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias, "mlp_bias": config.mlp_bias}


def _qwen2(config: PreTrainedConfig) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: PreTrainedConfig) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias, "head_norms": True}


FAMILIES: dict[str, Callable[[PreTrainedConfig], dict[str, Any]]] = {
    "LlamaForCausalLM": _llama,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
}


def supported_architecture(architectures: list[str] | None) -> str:
    for architecture in architectures or ():
        if architecture in FAMILIES:
            return architecture
    named = ", ".join(architectures) if architectures else "a config.json without `architectures`"
    raise StartupError(f"{named} is not supported; these are: {', '.join(FAMILIES)}")


def decoder_shape(config: PreTrainedConfig) -> DecoderShape:
    family = FAMILIES[supported_architecture(config.architectures)]
    if config.hidden_act != "silu":
        raise StartupError(f"the activation {config.hidden_act!r} is not supported; 'silu' is")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise StartupError("sliding-window layers (use_sliding_window) are not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError(
            f"{config.num_attention_heads} attention heads do not divide among {config.num_key_value_heads} KV heads"
        )
    return DecoderShape(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        **family(config),
    )


def build_model(config: PreTrainedConfig, context_length: int, dtype: torch.dtype, device: torch.device) -> Decoder:
    """The model with uninitialised weights."""
    model = outline_model(config, context_length, dtype, device)
    allocate(model, device)
    return model


def outline_model(config: PreTrainedConfig, context_length: int, dtype: torch.dtype, device: torch.device) -> Decoder:
    """The model without memory for its weights, so that layers can be replaced before they take any."""
    shape = decoder_shape(config)
    with device:
        cos_sin = rotary_table(config, shape.head_dim, context_length)
    with torch.device("meta"):
        return Decoder(shape, cos_sin, dtype)
