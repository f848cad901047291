"""A linear layer with too few outputs to fill the GPU. Each tile's inputs are cut into *splits*, one for each program.

A second kernel adds the splits up, always in the same order, so the result does not vary from run to run.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from splitserve_kernels.chaining import CACHE_LINE_BYTES, chained, let_next_start, prefetch, wait_for_inputs
from splitserve_kernels.matmul import PREFETCH_LINES, MatmulTiles

LINE = tl.constexpr(CACHE_LINE_BYTES.value // 2)  # in 16-bit floats
SUM_BLOCK = 512


@triton.jit
def _prefetch_tile(
    matrix: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = tl.minimum(first_row + tl.arange(0, ROWS), num_rows - 1).to(tl.int64)
    columns = tl.minimum(first_column + tl.arange(0, LINES) * LINE, num_columns - 1)
    prefetch(matrix + rows[:, None] * num_columns + columns[None, :], CHAINED)


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_split"])
def _matmul_splits(
    input_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    blocks_per_split: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    first_token, first_row, split = tl.program_id(0) * TOKENS, tl.program_id(1) * ROWS, tl.program_id(2)
    first_input = split * blocks_per_split * INPUTS
    if ONE_BLOCK:  # all of the program's weights then wait in shared memory
        rows = weight_tiles.load([first_row, first_input])
    else:
        _prefetch_tile(weight, first_row, first_input, num_rows, num_inputs, ROWS, PREFETCH_LINES // ROWS, CHAINED)
    wait_for_inputs(CHAINED)
    if residual is not None:  # noqa: SIM102 (Triton settles this test while compiling)
        if split == 0:  # for `_sum_splits`: attention may have pushed it out of L2
            _prefetch_tile(residual, first_token, first_row, num_tokens, num_rows, TOKENS, ROWS // LINE, CHAINED)

    # With the weights on the left, Hopper's own products also serve fewer than 64 tokens.
    if ONE_BLOCK:
        result = tl.dot(rows, input_tiles.load([first_token, first_input]).T)
    else:
        result = tl.zeros((ROWS, TOKENS), tl.float32)
        for block in range(blocks_per_split):
            first = first_input + block * INPUTS
            result = tl.dot(weight_tiles.load([first_row, first]), input_tiles.load([first_token, first]).T, result)
    tokens, outputs = first_token + tl.arange(0, TOKENS)[None, :], first_row + tl.arange(0, ROWS)[:, None]
    offsets = (tokens.to(tl.int64) * tl.num_programs(2) + split) * num_rows + outputs
    tl.store(partials + offsets, result, (tokens < num_tokens) & (outputs < num_rows))


@triton.jit
def _sum_splits(
    partials: tl.tensor,
    outputs: tl.tensor,
    num_rows: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < num_rows
    outputs += token * num_rows + channels
    wait_for_inputs(CHAINED)
    total = tl.load(outputs, inside).to(tl.float32) if ACCUMULATE else tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        total += tl.load(partials + (token * NUM_SPLITS + split) * num_rows + channels, inside)
    tl.store(outputs, total, inside)


def split_matmul(
    inputs: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, tiles: MatmulTiles
) -> torch.Tensor:
    """`matmul.matmul` without a gate, for tiles of at least 64 rows."""
    (num_tokens, num_inputs), num_rows, num_splits = inputs.shape, len(weight), tiles.num_splits
    outputs = inputs.new_empty(num_tokens, num_rows) if residual is None else residual
    partials = inputs.new_empty(num_tokens, num_splits, num_rows, dtype=torch.float32)
    blocks_per_split = triton.cdiv(num_inputs, num_splits * tiles.block_inputs)
    _matmul_splits[(triton.cdiv(num_tokens, tiles.block_tokens), triton.cdiv(num_rows, tiles.block_rows), num_splits)](
        TensorDescriptor.from_tensor(inputs, [tiles.block_tokens, tiles.block_inputs]),
        TensorDescriptor.from_tensor(weight, [tiles.block_rows, tiles.block_inputs]),
        weight,
        residual,
        partials,
        num_tokens,
        num_rows,
        num_inputs,
        blocks_per_split,
        TOKENS=tiles.block_tokens,
        ROWS=tiles.block_rows,
        INPUTS=tiles.block_inputs,
        ONE_BLOCK=blocks_per_split == 1,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **chained(),
    )
    return sum_splits(partials, outputs, accumulate=residual is not None)


def sum_splits(partials: torch.Tensor, outputs: torch.Tensor, *, accumulate: bool) -> torch.Tensor:
    """From [token, split, channel] to [token, channel]."""
    num_tokens, num_splits, num_rows = partials.shape
    _sum_splits[(num_tokens, triton.cdiv(num_rows, SUM_BLOCK))](
        partials, outputs, num_rows, num_splits, accumulate, SUM_BLOCK, num_warps=2, **chained()
    )
    return outputs
