"""A linear layer for several tokens, on the tensor cores, with the activation or residual in the same kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import (
    CACHE_LINE_BYTES,
    chained,
    let_next_start,
    num_multiprocessors,
    prefetch,
    wait_for_inputs,
)

# Tiles that run side by side share this many blocks of tokens, so that those stay in L2.
TOKEN_BLOCKS_PER_BAND = tl.constexpr(16)
PREFETCH_LINES = tl.constexpr(1024)


class MatmulTiles(NamedTuple):
    block_tokens: int
    block_rows: int  # of the weight; a gated layer has two per output
    block_inputs: int
    num_warps: int
    num_stages: int
    persistent: bool = False  # one program per multiprocessor, which loads its next tile while it stores the last
    num_splits: int = 1  # of the inputs; more than one is for `split_matmul`


class Scaling(NamedTuple):
    """What turns a product of FP8 codes into outputs of `dtype`."""

    token_scales: torch.Tensor
    row_scales: torch.Tensor
    dtype: torch.dtype


@triton.jit
def _tile_origin(
    tile: tl.tensor, num_tokens: tl.tensor, num_outputs: tl.tensor, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    tiles_per_band = TOKEN_BLOCKS_PER_BAND * tl.cdiv(num_outputs, OUTPUTS)
    first_block = tile // tiles_per_band * TOKEN_BLOCKS_PER_BAND
    band_height = tl.minimum(tl.cdiv(num_tokens, TOKENS) - first_block, TOKEN_BLOCKS_PER_BAND)
    within_band = tile % tiles_per_band
    return (first_block + within_band % band_height) * TOKENS, within_band // band_height * OUTPUTS


@triton.jit
def row_ids(lanes: tl.tensor, first_output: tl.tensor, num_outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """A gated tile has its gate rows, then its up rows. Lanes past the end repeat the last output."""
    return tl.minimum(first_output + lanes % OUTPUTS, num_outputs - 1) + lanes // OUTPUTS * num_outputs


@triton.jit
def _prefetch_rows(
    weight: tl.tensor,
    first_output: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = row_ids(tl.arange(0, ROWS), first_output, num_outputs, OUTPUTS)
    line: tl.constexpr = CACHE_LINE_BYTES * 8 // weight.dtype.element_ty.primitive_bitwidth
    channels = tl.minimum(tl.arange(0, PREFETCH_LINES // ROWS) * line, num_inputs - 1)
    prefetch(weight + rows[:, None].to(tl.int64) * num_inputs + channels[None, :], CHAINED)


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul(
    input_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    output_tiles: tl.tensor,
    weight: tl.tensor,
    token_scales: tl.tensor,
    row_scales: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    num_tiles = tl.cdiv(num_tokens, TOKENS) * tl.cdiv(num_outputs, OUTPUTS)
    if tl.program_id(0) < 256:  # later programs start when the wait is long over
        _, prefetched = _tile_origin(tl.program_id(0), num_tokens, num_outputs, TOKENS, OUTPUTS)
        _prefetch_rows(weight, prefetched, num_outputs, num_inputs, OUTPUTS, ROWS, CHAINED)
    wait_for_inputs(CHAINED)

    # The stores count tiles on their own. Sharing the loads' count would tie the two ends of the pipeline together.
    stored_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=PERSISTENT):
        first_token, first_output = _tile_origin(tile, num_tokens, num_outputs, TOKENS, OUTPUTS)
        result = tl.zeros((TOKENS, ROWS), tl.float32)
        for block in range(tl.cdiv(num_inputs, INPUTS)):
            values = input_tiles.load([first_token, block * INPUTS])
            rows = weight_tiles.load([0, first_output, block * INPUTS]).reshape(ROWS, INPUTS)
            result = tl.dot(values, rows.T, result)

        stored_tile += tl.num_programs(0)
        first_token, first_output = _tile_origin(stored_tile, num_tokens, num_outputs, TOKENS, OUTPUTS)
        if token_scales is not None:
            tokens = tl.minimum(first_token + tl.arange(0, TOKENS), num_tokens - 1)
            scaled_rows = row_ids(tl.arange(0, ROWS), first_output, num_outputs, OUTPUTS)
            result = result * tl.load(token_scales + tokens)[:, None] * tl.load(row_scales + scaled_rows)[None, :]
        if GATED:
            gate, up = result.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
            finished = silu_gate(gate, up)
        else:
            finished = result
        if ACCUMULATE and token_scales is not None:  # FP8's tiles leave no shared memory for a load
            output_tiles.atomic_add([first_token, first_output], finished.to(output_tiles.dtype))
        else:
            if ACCUMULATE:
                finished += output_tiles.load([first_token, first_output]).to(tl.float32)
            output_tiles.store([first_token, first_output], finished.to(output_tiles.dtype))


def matmul(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    gated: bool,
    residual: torch.Tensor | None,
    tiles: MatmulTiles,
    scaling: Scaling | None = None,
) -> torch.Tensor:
    """`linear.linear` without norm or bias, for 16-bit floats or FP8, in rows of whole multiples of 16 bytes."""
    num_tokens, num_inputs = inputs.shape
    rows_per_output = 2 if gated else 1
    num_outputs, block_outputs = weight.shape[0] // rows_per_output, tiles.block_rows // rows_per_output
    token_scales, row_scales, dtype = scaling or (None, None, inputs.dtype)
    outputs = inputs.new_empty(num_tokens, num_outputs, dtype=dtype) if residual is None else residual
    num_tiles = triton.cdiv(num_tokens, tiles.block_tokens) * triton.cdiv(num_outputs, block_outputs)
    _matmul[(min(num_tiles, num_multiprocessors()) if tiles.persistent else num_tiles,)](
        TensorDescriptor.from_tensor(inputs, [tiles.block_tokens, tiles.block_inputs]),
        TensorDescriptor(
            weight,
            [rows_per_output, num_outputs, num_inputs],
            [num_outputs * num_inputs, num_inputs, 1],
            [rows_per_output, block_outputs, tiles.block_inputs],
        ),
        TensorDescriptor.from_tensor(outputs, [tiles.block_tokens, block_outputs]),
        weight,
        token_scales,
        row_scales,
        num_tokens,
        num_outputs,
        num_inputs,
        GATED=gated,
        ACCUMULATE=residual is not None,
        TOKENS=tiles.block_tokens,
        ROWS=tiles.block_rows,
        INPUTS=tiles.block_inputs,
        PERSISTENT=tiles.persistent,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **chained(),
    )
    return outputs
