"""A linear layer for one token, with the norm before it and the activation or residual after it in the same kernel.

At one token a step does little but read weights, so what counts is that memory never idles between kernels. Each
program therefore loads its first tile of weights while the kernel before it is still running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.operands import Norm


class MatvecTiles(NamedTuple):
    block_outputs: int
    block_inputs: int
    num_warps: int


@triton.jit
def _load_weights(rows: tl.tensor, gains: tl.tensor, channels: tl.tensor, NUM_INPUTS: tl.constexpr) -> tl.tensor:
    inside = channels < NUM_INPUTS
    tile = tl.load(rows + channels[None, :], inside[None, :], other=0.0, eviction_policy="evict_first")
    return tile, 1.0 if gains is None else tl.load(gains + channels, inside, other=0.0).to(tl.float32)


@triton.jit
def _multiply(tile: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Sums each 8 neighbouring products. One thread holds those, so this costs nothing and frees registers."""
    products = tile.to(tl.float32) * values[None, :]
    return tl.sum(tl.reshape(products, (tile.shape[0], tile.shape[1] // 8, 8)), 2)


@triton.jit
def _matvec(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    outputs: tl.tensor,
    eps: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    rows_per_output: tl.constexpr = 2 if GATED else 1
    lanes = tl.arange(0, BLOCK_OUTPUTS * rows_per_output)
    first_output = tl.program_id(0) * BLOCK_OUTPUTS
    # An output's gate row and up row lie in neighbouring lanes. Lanes past the end repeat the last output.
    row_ids = tl.minimum(first_output + lanes // rows_per_output, NUM_OUTPUTS - 1)
    row_ids += lanes % rows_per_output * NUM_OUTPUTS
    rows = weight + row_ids[:, None].to(tl.int64) * NUM_INPUTS
    channels = tl.arange(0, BLOCK_INPUTS)
    tile, tile_gains = _load_weights(rows, gains, channels, NUM_INPUTS)

    wait_for_inputs(CHAINED)
    targets = first_output + tl.arange(0, BLOCK_OUTPUTS)
    residual = tl.load(outputs + targets, targets < NUM_OUTPUTS).to(tl.float32) if ACCUMULATE else 0.0
    values = tl.load(inputs + channels, channels < NUM_INPUTS, other=0.0).to(tl.float32)
    squares = values * values
    products = _multiply(tile, values * tile_gains)
    for start in tl.range(BLOCK_INPUTS, NUM_INPUTS, BLOCK_INPUTS):
        tile, tile_gains = _load_weights(rows, gains, start + channels, NUM_INPUTS)
        values = tl.load(inputs + start + channels, start + channels < NUM_INPUTS, other=0.0).to(tl.float32)
        squares += values * values
        products += _multiply(tile, values * tile_gains)

    result = tl.sum(products, 1)
    if gains is not None:
        result *= tl.rsqrt(tl.sum(squares) / NUM_INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + row_ids).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_OUTPUTS, 2)))
        result = silu_gate(gate, up)
    tl.store(outputs + targets, result + residual, targets < NUM_OUTPUTS)


def matvec(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: torch.Tensor | None,
    tiles: MatvecTiles,
) -> torch.Tensor:
    """`linear.linear` for `inputs` of [1, channel]."""
    num_outputs, num_inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    outputs = inputs.new_empty(1, num_outputs) if residual is None else residual
    gains, eps = norm or (None, 0.0)
    _matvec[(triton.cdiv(num_outputs, tiles.block_outputs),)](
        inputs,
        weight,
        bias,
        gains,
        outputs,
        eps,
        NUM_OUTPUTS=num_outputs,
        NUM_INPUTS=num_inputs,
        GATED=gated,
        ACCUMULATE=residual is not None,
        BLOCK_OUTPUTS=tiles.block_outputs,
        BLOCK_INPUTS=min(tiles.block_inputs, triton.next_power_of_2(max(num_inputs, 8))),
        num_warps=tiles.num_warps,
        **chained(),
    )
    return outputs
