"""`matvec` for a few tokens, such as a draft's: the same small programs and fused ends, but on the tensor cores.

Weights go straight into the registers that a product reads. Nothing waits in shared memory, so the next kernel's
programs find room, and start loading, as this one's leave.

A product would have a warp load half a cache line from each of 8 rows, which is slow. So each row, and each token, is
dealt out to two *strands*, which the product takes for rows. Only the products of like strands count.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.matmul import row_ids
from splitserve_kernels.norm import rms_norm
from splitserve_kernels.operands import Norm

# A warp loads a piece at once: 16 bytes for each thread.
PIECE_STRANDS, PIECE_CHANNELS = tl.constexpr(8), tl.constexpr(32)
STRANDS = tl.constexpr(2)


class NarrowTiles(NamedTuple):
    block_tokens: int  # at least 4
    block_rows: int  # of the weight, at least 8; a gated layer has two per output
    block_inputs: int  # at least 64 for each warp
    num_warps: int


@triton.jit
def _pieces(ROWS: tl.constexpr, INPUTS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """A tile's rows and channels, as [strand, warp, piece, turn, channel]. Triton deals out threads in that order."""
    pieces = tl.arange(0, ROWS * STRANDS // PIECE_STRANDS)[None, None, :, None, None]
    strands = pieces * PIECE_STRANDS + tl.arange(0, PIECE_STRANDS)[:, None, None, None, None]
    turns = tl.arange(0, INPUTS // (WARPS * STRANDS * PIECE_CHANNELS))[None, None, None, :, None]
    warps = tl.arange(0, WARPS)[None, :, None, None, None]
    firsts = ((turns * WARPS + warps) * STRANDS + strands % STRANDS) * PIECE_CHANNELS
    return strands // STRANDS, firsts + tl.arange(0, PIECE_CHANNELS)[None, None, None, None, :]


@triton.jit
def _as_operand(tile: tl.tensor) -> tl.tensor:
    """To [warp, strand, channel], with the channels in the order in which the threads already have them."""
    WARPS: tl.constexpr = tile.shape[1]
    PIECES: tl.constexpr = tile.shape[2]
    TURNS: tl.constexpr = tile.shape[3]
    by_thread = tile.reshape(PIECE_STRANDS, WARPS, PIECES, TURNS, 4, 4, 2)
    return by_thread.permute(1, 2, 0, 3, 5, 4, 6).reshape(WARPS, PIECES * PIECE_STRANDS, TURNS * PIECE_CHANNELS)


@triton.jit
def _load_weights(rows: tl.tensor, channels: tl.tensor, NUM_INPUTS: tl.constexpr) -> tl.tensor:
    return _as_operand(tl.load(rows + channels, channels < NUM_INPUTS, other=0.0, eviction_policy="evict_first"))


@triton.jit
def _load_tokens(
    inputs: tl.tensor, is_token: tl.tensor, gains: tl.tensor, channels: tl.tensor, NUM_INPUTS: tl.constexpr
) -> tl.tensor:
    """The right operand, and each thread's sums of squares."""
    values = tl.load(inputs + channels, is_token & (channels < NUM_INPUTS), other=0.0)
    wide = values.to(tl.float32)
    squares = tl.sum(tl.sum(wide * wide, 3).reshape(PIECE_STRANDS, wide.shape[1], wide.shape[2], 4, 8), 4)
    if gains is not None:
        values *= tl.load(gains + channels, channels < NUM_INPUTS, other=0.0).to(values.dtype)
    return _as_operand(values).permute(0, 2, 1), squares


@triton.jit(do_not_specialize=["num_tokens"])
def _narrow_matmul(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    outputs: tl.tensor,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    first_output = tl.program_id(0) * OUTPUTS
    lanes, row_channels = _pieces(ROWS, INPUTS, WARPS)
    rows = weight + row_ids(lanes, first_output, NUM_OUTPUTS, OUTPUTS).to(tl.int64) * NUM_INPUTS
    tile = _load_weights(rows, row_channels, NUM_INPUTS)

    wait_for_inputs(CHAINED)
    tokens, token_channels = _pieces(TOKENS, INPUTS, WARPS)
    inputs, is_token = inputs + tokens * NUM_INPUTS, tokens < num_tokens
    values, squares = _load_tokens(inputs, is_token, gains, token_channels, NUM_INPUTS)
    products = tl.dot(tile, values, input_precision="ieee")
    for start in tl.range(INPUTS, NUM_INPUTS, INPUTS):
        tile = _load_weights(rows, start + row_channels, NUM_INPUTS)
        values, more_squares = _load_tokens(inputs, is_token, gains, start + token_channels, NUM_INPUTS)
        products = tl.dot(tile, values, products, input_precision="ieee")
        squares += more_squares

    strands = tl.arange(0, STRANDS)
    are_alike = strands[None, None, :, None, None] == strands[None, None, None, None, :]
    products = tl.where(are_alike, products.reshape(WARPS, ROWS, STRANDS, TOKENS, STRANDS), 0.0)
    result = tl.sum(tl.sum(tl.sum(products, 4), 2), 0)
    if gains is not None:
        by_strand = tl.sum(squares, 3).permute(1, 2, 0).reshape(WARPS, TOKENS, STRANDS)
        result *= tl.rsqrt(tl.sum(tl.sum(by_strand, 2), 0) / NUM_INPUTS + eps)[None, :]
    if bias is not None:
        result += tl.load(bias + row_ids(tl.arange(0, ROWS), first_output, NUM_OUTPUTS, OUTPUTS))[:, None]
    if GATED:
        gate, up = result.reshape(2, OUTPUTS, TOKENS).permute(1, 2, 0).split()
        result = silu_gate(gate, up)
    targets, owners = first_output + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, TOKENS)[None, :]
    outputs, is_output = outputs + owners * NUM_OUTPUTS + targets, (owners < num_tokens) & (targets < NUM_OUTPUTS)
    if ACCUMULATE:
        result += tl.load(outputs, is_output).to(tl.float32)
    tl.store(outputs, result, is_output)


def narrow_matmul(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: torch.Tensor | None,
    tiles: NarrowTiles,
) -> torch.Tensor:
    """`linear.linear` for up to `block_tokens` tokens."""
    rows_per_output = 2 if gated else 1
    num_outputs = weight.shape[0] // rows_per_output
    outputs = inputs.new_empty(len(inputs), num_outputs) if residual is None else residual
    if norm is not None and inputs.dtype == torch.float16:  # the gains could overflow inputs that are not yet scaled
        inputs, norm = rms_norm(inputs, norm), None
    gains, eps = norm or (None, 0.0)
    _narrow_matmul[(triton.cdiv(num_outputs, tiles.block_rows // rows_per_output),)](
        inputs,
        weight,
        bias,
        gains,
        outputs,
        eps,
        len(inputs),
        NUM_OUTPUTS=num_outputs,
        NUM_INPUTS=weight.shape[1],
        GATED=gated,
        ACCUMULATE=residual is not None,
        TOKENS=tiles.block_tokens,
        ROWS=tiles.block_rows,
        INPUTS=tiles.block_inputs,
        WARPS=tiles.num_warps,
        num_warps=tiles.num_warps,
        num_stages=1,
        **chained(),
    )
    return outputs
