"""Low-rank adapters, a different one for each token. Tokens stay in their order.

`_shrink` has a program for each slot and block of tokens, which leaves at once if none of the tokens is the slot's.
`_expand` multiplies by several slots' weights at once, with zeros where a token has another slot. That wastes products
in a batch of decodes, where they are free, and none in a prompt, whose tokens share one slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import CACHE_LINE_BYTES, chained, let_next_start, prefetch, wait_for_inputs
from splitserve_kernels.operands import RANK_BLOCK, AdapterWeights

RANKS = tl.constexpr(RANK_BLOCK)
MAX_PARTS = 3


class AdapterTiles(NamedTuple):
    shrink_tokens: int
    block_inputs: int
    num_splits: int  # of the inputs; `_expand` adds them up
    expand_tokens: int
    block_outputs: int
    block_slots: int
    expand_warps: int


# By the most tokens that they are for.
TILES = {
    128: AdapterTiles(64, 256, 8, 64, 128, 8, 8),
    512: AdapterTiles(64, 256, 4, 64, 128, 8, 8),
    2**31: AdapterTiles(64, 128, 2, 32, 128, 1, 4),
}


@triton.jit(do_not_specialize=["num_tokens"])
def _shrink(
    inputs: tl.tensor,
    down: tl.tensor,
    num_blocks: tl.tensor,
    token_slots: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    block_stride: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    split, slot, block = tl.program_id(1), tl.program_id(2) // MAX_BLOCKS, tl.program_id(2) % MAX_BLOCKS
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    is_own = tl.load(token_slots + tokens, tokens < num_tokens, other=-1) == slot
    if block < tl.max(is_own.to(tl.int32)) * tl.load(num_blocks + slot):
        NUM_STEPS: tl.constexpr = (NUM_INPUTS + NUM_SPLITS * INPUTS - 1) // (NUM_SPLITS * INPUTS)
        LINE: tl.constexpr = CACHE_LINE_BYTES * 8 // down.dtype.element_ty.primitive_bitwidth
        first, columns = split * NUM_STEPS * INPUTS, tl.arange(0, COLUMNS)
        is_column = columns < NUM_PARTS * RANKS
        rows = down + tl.program_id(2).to(tl.int64) * block_stride
        rows += tl.minimum(columns, NUM_PARTS * RANKS - 1)[:, None] * NUM_INPUTS
        lines = first + tl.minimum(tl.arange(0, 512 // COLUMNS) * LINE, NUM_STEPS * INPUTS - 1)
        prefetch(rows + tl.minimum(lines, NUM_INPUTS - 1)[None, :], CHAINED)
        wait_for_inputs(CHAINED)

        token_rows = inputs + tokens.to(tl.int64)[:, None] * NUM_INPUTS
        result = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for step in range(NUM_STEPS):
            channels = (first + step * INPUTS + tl.arange(0, INPUTS))[None, :]
            values = tl.load(token_rows + channels, is_own[:, None] & (channels < NUM_INPUTS), other=0.0)
            weights = tl.load(rows + channels, is_column[:, None] & (channels < NUM_INPUTS), other=0.0)
            result = tl.dot(values, weights.T, result, input_precision="ieee")
        starts = ((tokens.to(tl.int64) * MAX_BLOCKS + block) * NUM_SPLITS + split) * NUM_PARTS * RANKS
        tl.store(partials + starts[:, None] + columns[None, :], result, is_own[:, None] & is_column[None, :])
    elif tl.program_id(0) + split + tl.program_id(2) == 0:
        wait_for_inputs(CHAINED)


@triton.jit
def _part_delta(
    partials: tl.tensor,
    up: tl.tensor,
    num_blocks: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    inside: tl.tensor,
    first_slot: tl.tensor,
    last_slot: tl.tensor,
    block_stride: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """`partials` points at the part's first rank, and `up` at its channels in the first row."""
    TOKENS: tl.constexpr = tokens.shape[0]
    result = tl.zeros((TOKENS, inside.shape[0]), tl.float32)
    lanes = tl.arange(0, SLOTS * RANKS)
    for block in tl.range(tl.max(blocks), num_stages=1):
        starts = (tokens * MAX_BLOCKS + block) * NUM_SPLITS * NUM_PARTS * RANKS
        shrunk = tl.zeros((TOKENS, RANKS), tl.float32)
        for split in tl.static_range(NUM_SPLITS):
            places = partials + starts[:, None] + split * NUM_PARTS * RANKS + tl.arange(0, RANKS)[None, :]
            shrunk += tl.load(places, (block < blocks)[:, None], other=0.0)
        narrow = shrunk.to(up.dtype.element_ty)
        for first in tl.range(first_slot, last_slot + 1, SLOTS, num_stages=1):
            lane_slots = first + lanes // RANKS
            is_filled = block < tl.load(num_blocks + lane_slots, lane_slots <= last_slot, other=0)
            rows = (lane_slots * MAX_BLOCKS + block).to(tl.int64) * block_stride + lanes % RANKS * NUM_OUTPUTS
            weights = tl.load(up[None, :] + rows[:, None], is_filled[:, None] & inside[None, :], other=0.0)
            is_own = slots[:, None, None] == (first + tl.arange(0, SLOTS))[None, :, None]
            wide = tl.where(is_own, narrow[:, None, :], 0.0).to(weights.dtype).reshape(TOKENS, SLOTS * RANKS)
            result = tl.dot(wide, weights, result, input_precision="ieee")
    return result


@triton.jit(do_not_specialize=["num_tokens"])
def _expand(
    partials: tl.tensor,
    up: tl.tensor,
    num_blocks: tl.tensor,
    token_slots: tl.tensor,
    projected: tl.tensor,
    outputs: tl.tensor,
    num_tokens: tl.tensor,
    block_stride: tl.tensor,
    WIDTH_0: tl.constexpr,
    WIDTH_1: tl.constexpr,
    WIDTH_2: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    GATED: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    NUM_OUTPUTS: tl.constexpr = WIDTH_0 + WIDTH_1 + WIDTH_2
    END_0: tl.constexpr = (WIDTH_0 + OUTPUTS - 1) // OUTPUTS
    END_1: tl.constexpr = END_0 + (WIDTH_1 + OUTPUTS - 1) // OUTPUTS
    # No tile lies in two parts.
    tile = tl.program_id(0)
    past_0, past_1 = (tile >= END_0).to(tl.int32), (tile >= END_1).to(tl.int32)
    channels = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    channels -= past_0 * (END_0 * OUTPUTS - WIDTH_0) + past_1 * ((END_1 - END_0) * OUTPUTS - WIDTH_1)
    inside = channels < WIDTH_0 + past_0 * WIDTH_1 + past_1 * WIDTH_2

    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slots = tl.load(token_slots + tokens, tokens < num_tokens, other=-1)
    blocks = tl.load(num_blocks + slots, slots >= 0, other=0)
    last_slot = tl.max(slots)
    first_slot = tl.maximum(tl.min(tl.where(slots >= 0, slots, last_slot)), 0)
    if SLOTS > 1:
        lanes = tl.arange(0, SLOTS * RANKS)
        lane_slots = tl.maximum(tl.minimum(first_slot + lanes // RANKS, last_slot), 0)
        rows = up + lane_slots.to(tl.int64) * MAX_BLOCKS * block_stride + lanes % RANKS * NUM_OUTPUTS
        lines = tl.min(channels) + tl.arange(0, 2) * (OUTPUTS // 2)
        prefetch(rows[:, None] + tl.minimum(lines, NUM_OUTPUTS - 1)[None, :], CHAINED)
        if GATED:
            prefetch(rows[:, None] + tl.minimum(lines + WIDTH_0, NUM_OUTPUTS - 1)[None, :], CHAINED)
    wait_for_inputs(CHAINED)

    places = projected + tokens[:, None] * NUM_OUTPUTS + channels[None, :]
    mask = (tokens < num_tokens)[:, None] & inside[None, :]
    values = tl.load(places, mask, other=0.0)
    if GATED:
        others = tl.load(places + WIDTH_0, mask, other=0.0)
    result = values.to(tl.float32) + _part_delta(
        partials + (past_0 + past_1) * RANKS, up + channels, num_blocks, tokens, slots, blocks, inside, first_slot,
        last_slot, block_stride, NUM_OUTPUTS, NUM_PARTS, MAX_BLOCKS, NUM_SPLITS, SLOTS,
    )  # fmt: skip
    if GATED:
        factors = others.to(tl.float32) + _part_delta(
            partials + RANKS, up + WIDTH_0 + channels, num_blocks, tokens, slots, blocks, inside, first_slot,
            last_slot, block_stride, NUM_OUTPUTS, NUM_PARTS, MAX_BLOCKS, NUM_SPLITS, SLOTS,
        )  # fmt: skip
        tl.store(outputs + tokens[:, None] * WIDTH_0 + channels[None, :], silu_gate(result, factors), mask)
    else:
        tl.store(places, result, mask)


def add_adapters(
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    weights: AdapterWeights,
    slots: torch.Tensor,
    gated: bool,
    tiles: AdapterTiles | None = None,
) -> torch.Tensor:
    """Add to `outputs`, in place, what each token's adapter makes of `inputs`. With `gated`, gate the sum's halves.

    Both are contiguous, [token, channel]. `slots` is [token], with -1 for no adapter, and is part of the step's plan.
    """
    num_tokens, (num_slots, max_blocks, num_parts, _, num_inputs) = len(inputs), weights.down.shape
    tiles = tiles or next(tiles for limit, tiles in TILES.items() if num_tokens <= limit)
    block_stride = weights.down.stride(1 if max_blocks > 1 else 0)  # a dimension of one may have any stride
    columns = triton.next_power_of_2(num_parts * RANK_BLOCK)
    partials = inputs.new_empty(num_tokens, max_blocks, tiles.num_splits, num_parts, RANK_BLOCK, dtype=torch.float32)
    _shrink[(triton.cdiv(num_tokens, tiles.shrink_tokens), tiles.num_splits, num_slots * max_blocks)](
        inputs,
        weights.down,
        weights.num_blocks,
        slots,
        partials,
        num_tokens,
        block_stride,
        NUM_INPUTS=num_inputs,
        NUM_PARTS=num_parts,
        MAX_BLOCKS=max_blocks,
        NUM_SPLITS=tiles.num_splits,
        TOKENS=tiles.shrink_tokens,
        COLUMNS=columns,
        INPUTS=tiles.block_inputs * 2 // inputs.element_size() // (2 if num_parts > 2 else 1),
        num_stages=3,
        **chained(),
    )
    widths = weights.widths[:1] if gated else weights.widths
    results = outputs.new_empty(num_tokens, widths[0]) if gated else outputs
    block_outputs = tiles.block_outputs // 2 if gated and inputs.element_size() > 2 else tiles.block_outputs
    _expand[(sum(triton.cdiv(width, block_outputs) for width in widths), triton.cdiv(num_tokens, tiles.expand_tokens))](
        partials,
        weights.up,
        weights.num_blocks,
        slots,
        outputs,
        results,
        num_tokens,
        block_stride,
        *weights.widths,
        *[0] * (MAX_PARTS - num_parts),
        NUM_PARTS=num_parts,
        GATED=gated,
        MAX_BLOCKS=max_blocks,
        NUM_SPLITS=tiles.num_splits,
        TOKENS=tiles.expand_tokens,
        OUTPUTS=block_outputs,
        SLOTS=tiles.block_slots if inputs.element_size() == 2 else 1,  # float32 has no products to waste
        num_warps=tiles.expand_warps,
        **chained(),
    )
    return results
