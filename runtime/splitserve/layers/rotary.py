"""The table of rotary position embeddings."""

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from splitserve.errors import StartupError

# Scalings whose frequencies, within the model's own context length, do not depend on how long a sequence is.
FIXED_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")


def rotary_table(config: PreTrainedConfig, head_dim: int, context_length: int) -> torch.Tensor:
    """[position, channel] in float32: a half of cosines, then a half of sines."""
    parameters = config.rope_parameters
    scaling = parameters.get("rope_type", "default")
    if scaling not in FIXED_SCALINGS:
        raise StartupError(f"RoPE scaling {scaling!r} is not supported; these are: {', '.join(FIXED_SCALINGS)}")
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise StartupError("models that rotate only a part of each head (partial_rotary_factor) are not supported")
    if scaling == "default":
        frequencies, amplitude = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling](config)
    if divisors := getattr(config, "rope_frequency_divisors", None):  # a GGUF file has these in place of Llama 3's rule
        frequencies = frequencies / torch.tensor(divisors)
    angles = torch.outer(torch.arange(context_length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude
