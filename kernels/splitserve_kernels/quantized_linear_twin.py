import torch
from torch.nn import functional

from splitserve_kernels import linear_twin
from splitserve_kernels.activation_twin import gated_activation
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import Norm
from splitserve_kernels.quantized import FP8, FP8_MAX, Quantized, unpack_nibbles

BLOCK_WEIGHTS = 1 << 20  # are widened at once


def quantized_linear(
    inputs: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """It never rounds its inputs, since that gains nothing without FP8 products."""
    if norm is not None:
        inputs = rms_norm(inputs, norm)
    if weight.order is not None:
        inputs = inputs[:, weight.order]
    widened, num_rows = inputs.float(), max(BLOCK_WEIGHTS // weight.num_inputs, 1)
    blocks = (weight.rows(slice(first, first + num_rows)) for first in range(0, len(weight), num_rows))
    outputs = torch.cat([linear_twin.linear(widened, dequantize(block, torch.float32)) for block in blocks], dim=1)
    outputs = (outputs if bias is None else outputs + bias).to(inputs.dtype)
    if residual is not None:
        return residual.add_(outputs)
    return gated_activation(outputs) if gated else outputs


def dequantize(weight: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """[row, channel], with the channels in the order of the codes."""
    num_groups = weight.scales.shape[1]
    values = _code_values(weight.codes)
    if shortfall := num_groups * weight.group_size - values.shape[1]:
        values = functional.pad(values, (0, shortfall))
    groups = values.view(len(weight), num_groups, weight.group_size).mul_(weight.scales[:, :, None].float())
    if weight.offsets is not None:
        groups.add_(weight.offsets[:, :, None].float())
    return values[:, : weight.num_inputs].to(dtype)


def _code_values(codes: torch.Tensor) -> torch.Tensor:
    if codes.dtype == torch.int8:
        return codes.float()
    if codes.dtype == FP8:
        # Several times as fast as torch's own conversion on a CPU: the bits, moved into a float16, are value / 256.
        return codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
    return unpack_nibbles(codes).float()


def round_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 codes, and for each row the float32 scale that brings its largest value to FP8's."""
    values = values.float()
    scales = values.abs().amax(1, keepdim=True).clamp_(min=1e-12) / FP8_MAX
    return (values / scales).to(FP8), scales
