"""Reads the config.json of an EAGLE or EAGLE-3 head, most of whose own settings transformers leaves unchecked."""

from typing import Annotated, Any

import msgspec
from transformers import AutoConfig, PreTrainedConfig

from splitserve.errors import StartupError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class _Taps(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None


class _Speculator(_Taps, kw_only=True):
    """As the `speculators` library writes it. Its layer ids mean those layers' inputs, and not their outputs."""

    transformer_layer_config: dict[str, Any]
    norm_before_residual: bool = True


class _Head(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=256)]
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rope_theta: Annotated[float, msgspec.Meta(gt=0)] | None = None
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    num_aux_hidden_states: Size | None = None
    eagle_config: _Taps | None = None
    bias: bool | None = None
    qkv_bias: bool | None = None
    fc_norm: bool | None = None
    norm_before_fc: bool | None = None
    norm_before_residual: bool | None = None
    norm_output: bool | None = None


def head_config(settings: dict[str, Any]) -> PreTrainedConfig:
    if (kind := settings.get("speculators_model_type")) not in (None, "eagle3"):
        raise StartupError(f"its speculators_model_type is {kind!r}, and only 'eagle3' is supported")
    try:
        flat = _flattened(settings) if kind else settings
        msgspec.convert(flat, _Head)
        # Whatever its target's family, a head has Llama's layers. Qwen2's differ by their biases.
        return AutoConfig.for_model(**flat | {"model_type": "qwen2" if flat.get("model_type") == "qwen2" else "llama"})
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(f"its config.json is not valid: {' '.join(str(error).split())}") from None


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    speculator = msgspec.convert(settings, _Speculator)
    own = {name: settings[name] for name in _Head.__struct_fields__ if settings.get(name) is not None}
    if inputs := speculator.eagle_aux_hidden_state_layer_ids:
        own["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in inputs]}
    return speculator.transformer_layer_config | own | {"norm_before_residual": speculator.norm_before_residual}
