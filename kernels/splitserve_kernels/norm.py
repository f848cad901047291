"""RMS norm."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.operands import Norm


@triton.jit
def _rms_norm(
    inputs: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + channels
    gains = tl.load(weight + channels, inside).to(tl.float32)
    wait_for_inputs(CHAINED)
    values = tl.load(inputs + offsets, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(outputs + offsets, values * scale * gains, inside)


def rms_norm(inputs: torch.Tensor, norm: Norm) -> torch.Tensor:
    """`inputs` is contiguous, [token, channel]."""
    num_tokens, width = inputs.shape
    outputs = torch.empty_like(inputs)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    _rms_norm[(num_tokens,)](inputs, norm.weight, outputs, norm.eps, width, block, num_warps=num_warps, **chained())
    return outputs
