"""Rounds a layer's inputs to FP8 with a scale for each token, after the norm if there is one."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.operands import Norm
from splitserve_kernels.quantized import FP8, FP8_MAX

LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def _round_inputs(
    inputs: tl.tensor,
    gains: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs(CHAINED)
    values = tl.load(inputs + token * WIDTH + channels, channels < WIDTH, other=0.0).to(tl.float32)
    norm_scale = 1.0 if gains is None else tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if gains is not None:
        values *= tl.load(gains + channels, channels < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / LARGEST
    tl.store(codes + token * WIDTH + channels, (values * (1 / scale)).to(tl.float8e4nv), channels < WIDTH)
    tl.store(scales + token, scale * norm_scale)


def round_inputs(inputs: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Its twin is `quantized_linear_twin.round_rows`."""
    num_tokens, width = inputs.shape
    codes, scales = torch.empty_like(inputs, dtype=FP8), inputs.new_empty(num_tokens, 1, dtype=torch.float32)
    gains, eps = norm or (None, 0.0)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 1024, 1), 16)
    _round_inputs[(num_tokens,)](inputs, gains, codes, scales, eps, width, block, num_warps=num_warps, **chained())
    return codes, scales
