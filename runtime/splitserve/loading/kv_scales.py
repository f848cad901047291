"""Reads the scales that a checkpoint was calibrated with for an FP8 KV cache."""

import math

from torch import Tensor

from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.models.decoder import Decoder
from splitserve_kernels.operands import KvScales

# Each tool has its own name. The braces stand for k or v.
SCALE_NAMES = ("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def set_kv_scales(model: Decoder, stored: dict[str, Tensor]) -> None:
    for path, layer in model.named_modules():
        if isinstance(layer, Attention):
            scales = KvScales(*(_scale(stored, path.rpartition(".")[0], kind) for kind in "kv"))
            layer.rotary = layer.rotary._replace(kv_scales=scales)


def _scale(stored: dict[str, Tensor], parent: str, kind: str) -> float:
    """Of scales for each head, the largest serves all: FP8 is as precise for small values as for large ones."""
    for name in (f"{parent}.{pattern.format(kind)}" for pattern in SCALE_NAMES):
        if name in stored:
            scale = float(stored[name].float().max()) if stored[name].numel() else math.nan
            if not 0 < scale < math.inf:
                raise StartupError(f"{name} is {scale}, and a scale must be positive and finite")
            return scale
    return 1.0
