"""The table of rotary position embeddings."""

from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from splitserve.errors import StartupError

SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def rotary_table(
    config: PreTrainedConfig, head_dim: int, context_length: int, layer_type: str | None = None
) -> torch.Tensor:
    """[position, channel] in float32: a half of cosines, then a half of sines. It is narrower than a head if only the
    head's first channels rotate.

    Cached keys must stay valid, so no frequency depends on how long a sequence has become.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    scaling = parameters.get("rope_type", "default")
    if scaling not in SCALINGS:
        raise StartupError(f"RoPE scaling {scaling!r} is not supported; these are: {', '.join(SCALINGS)}")
    if scaling == "default":
        width = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        frequencies, amplitude = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
    else:
        length = context_length if uses_long_factors(parameters, context_length) else None
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling](config, seq_len=length, layer_type=layer_type)
    if divisors := getattr(config, "rope_frequency_divisors", None):  # a GGUF file has these in place of Llama 3's rule
        frequencies = frequencies / torch.tensor(divisors)
    angles = torch.outer(torch.arange(context_length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def uses_long_factors(parameters: dict[str, Any], context_length: int) -> bool:
    """LongRoPE has two sets of frequencies, and the server's context length chooses one for all requests."""
    is_longrope = parameters.get("rope_type") == "longrope"
    return is_longrope and context_length > parameters["original_max_position_embeddings"]
