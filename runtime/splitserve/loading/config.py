"""Reads what a checkpoint says about itself, and settles it with the user's options."""

from dataclasses import dataclass

import torch
from transformers import AutoConfig, PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.loading.source import ModelSource
from splitserve.models.families import decoder_shape, supported_architecture
from splitserve.options import ModelOptions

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


def read_config(source: ModelSource, options: ModelOptions) -> ModelConfig:
    """Refuses an unsupported model here, before its weights are downloaded."""
    settings = source.read_json("config.json")
    supported_architecture(settings.get("architectures"))
    try:
        config = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(f"config.json of {source.name} is not valid: {' '.join(str(error).split())}") from None
    decoder_shape(config)
    return ModelConfig(
        config, _dtype(config, options), _context_length(config, options), _eos_token_ids(config, source)
    )


def _dtype(config: PreTrainedConfig, options: ModelOptions) -> torch.dtype:
    name = str(config.dtype or "float32").removeprefix("torch.") if options.dtype == "auto" else options.dtype
    if name not in DTYPES:
        raise StartupError(f"the checkpoint's type, {name}, is not supported; choose one with --dtype")
    return DTYPES[name]


def _context_length(config: PreTrainedConfig, options: ModelOptions) -> int:
    rope = config.rope_parameters
    limit: int = config.max_position_embeddings
    if rope.get("rope_type") == "yarn":  # Qwen's cards have users add YaRN and leave the length as it is
        limit = max(limit, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
    if options.context_length is not None and options.context_length > limit:
        raise StartupError(f"--context-length {options.context_length} is above the model's own, {limit}")
    return options.context_length or limit


def _eos_token_ids(config: PreTrainedConfig, source: ModelSource) -> list[int]:
    generation = source.read_json("generation_config.json") if source.has("generation_config.json") else {}
    token_ids: set[int] = set()
    for value in (config.eos_token_id, generation.get("eos_token_id")):
        if value is not None:
            token_ids.update(value if isinstance(value, list) else [value])
    return sorted(token_id for token_id in token_ids if 0 <= token_id < config.vocab_size)
