"""Reads what a checkpoint says about itself, and settles it with the user's options."""

import json
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.loading.pooling import Pooling, read_pooling
from splitserve.loading.quantization import Quantization, settle_quantization
from splitserve.loading.source import ModelSource
from splitserve.loading.validators import import_validators_alone
from splitserve.models.bert import first_position
from splitserve.models.families import outline_model, supported_architecture
from splitserve.options import ModelOptions

logger = logging.getLogger(__name__)

LONGER_CONTEXT_VARIABLE = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
T5_POSITIONS = 512
DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class ModelConfig:
    transformers: PreTrainedConfig
    dtype: torch.dtype
    context_length: int
    eos_token_ids: list[int]
    overrides: str = "{}"  # of config.json, in a canonical form; they are part of the model's identity
    quantization: Quantization = None
    pooling: Pooling | None = None


def read_config(source: ModelSource, options: ModelOptions) -> ModelConfig:
    """Refuses an unsupported model here, before its weights are downloaded."""
    own_settings, overrides = source.read_json("config.json"), json.loads(options.json_model_override_args)
    settings = _overridden(own_settings, overrides)
    supported_architecture(settings.get("architectures"))
    quantization = settle_quantization(settings.pop("quantization_config", None), options)
    import_validators_alone()
    try:
        config = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' validators share no base class
        subject = f"config.json of {source.name}" + (", with --json-model-override-args," if overrides else "")
        raise StartupError(f"{subject} is not valid: {' '.join(str(error).split())}") from None
    for name in overrides.keys() - own_settings.keys() - {"rope_scaling", "rope_theta", "torch_dtype"}:
        if not hasattr(type(config), name):
            logger.warning("--json-model-override-args: the model has no setting %r", name)
    pooling = read_pooling(source, config, outline_model(config, 1, torch.float32, torch.device("cpu")), options)
    dtype, context_length = _dtype(config, options), _context_length(config, options)
    eos_token_ids = _eos_token_ids(config, source)
    return ModelConfig(
        config, dtype, context_length, eos_token_ids, options.json_model_override_args, quantization, pooling
    )


def rope_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Empty for a model without RoPE."""
    return getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Model cards advise the old names of settings, whichever names their config.json has."""
    merged = settings | overrides
    if "torch_dtype" in overrides:
        merged.pop("dtype", None)
    if "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
    elif isinstance(rope := settings.get("rope_parameters"), dict) and {"rope_scaling", "rope_theta"} & set(overrides):
        scaling = dict(merged.pop("rope_parameters"))
        theta = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in rope else {}
        merged = theta | {"rope_scaling": scaling} | merged
    return merged


def _dtype(config: PreTrainedConfig, options: ModelOptions) -> torch.dtype:
    name = str(config.dtype or "float32").removeprefix("torch.") if options.dtype == "auto" else options.dtype
    if name not in DTYPES:
        raise StartupError(f"the checkpoint's type, {name}, is not supported; choose one with --dtype")
    return DTYPES[name]


def _context_length(config: PreTrainedConfig, options: ModelOptions) -> int:
    rope = rope_of(config)
    # T5 names no limit, and was trained on that many tokens for each of prompt and answer.
    num_positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", 2 * T5_POSITIONS)
    limit: int = num_positions - first_position(config)
    if rope.get("rope_type") == "yarn":  # Qwen's cards have users add YaRN and leave the length as it is
        limit = max(limit, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
    if options.context_length is not None and options.context_length > limit:
        excess = f"--context-length {options.context_length} is above the model's own, {limit}"
        if not (options.allow_longer_context or os.environ.get(LONGER_CONTEXT_VARIABLE, "").lower() in ("1", "true")):
            raise StartupError(f"{excess}; if worse answers beyond that are acceptable, add --allow-longer-context")
        if rope.get("rope_type") == "dynamic":
            raise StartupError(f"{excess}, beyond which its dynamic RoPE scaling would outdate the cached KV")
        logger.warning("%s", excess)
    return options.context_length or limit


def _eos_token_ids(config: PreTrainedConfig, source: ModelSource) -> list[int]:
    generation = source.read_json("generation_config.json") if source.has("generation_config.json") else {}
    token_ids: set[int] = set()
    text = config.get_text_config(decoder=True)
    for value in (getattr(config, "eos_token_id", None), text.eos_token_id, generation.get("eos_token_id")):
        if value is not None:
            token_ids.update(value if isinstance(value, list) else [value])
    return sorted(token_id for token_id in token_ids if 0 <= token_id < text.vocab_size)
