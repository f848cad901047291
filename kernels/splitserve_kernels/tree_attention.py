"""Attention for a few draft tokens per entry, each of which sees the row's past and its own ancestors.

Like a decode it is bound by reading KV, so it has the same splits, and all of an entry's tokens share one product.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs, wait_if_first
from splitserve_kernels.decode_attention import SPLIT_FIELDS, DecodeTiles, merge_splits, plan_splits
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import for_products
from splitserve_kernels.operands import GroupBatch, KvScales, Rotated
from splitserve_kernels.paged import (
    attend,
    block_dim_of,
    fit_tile,
    is_ancestor,
    load_keys_and_values,
    prefetch_keys_and_values,
    scoring_arguments,
)
from splitserve_kernels.tuning import by_count

# For up to so many entries. A few do without stages, whose shared memory would come out of `narrow_matmul`'s L1.
TILES_BY_ENTRIES = {2: DecodeTiles(128, 128, 2, 4, 1), 256: DecodeTiles(32, 64, 3, 1, 4)}
FLOAT32_BLOCK_TOKENS = 32  # more would spill registers to a stack that takes gigabytes
LANES_PER_WARP = 16
MAX_LANES = 64


@triton.jit(do_not_specialize=["width", "num_draft_slots"])
def _tree_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    page_table: tl.tensor,
    splits: tl.tensor,
    ancestors: tl.tensor,
    token_positions: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    value_scale: tl.tensor,
    width: tl.tensor,
    num_draft_slots: tl.tensor,
    query_stride: tl.tensor,
    page_table_stride: tl.tensor,
    GROUP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A lane is one query head of one of the entry's `width` tokens."""
    NUM_HEADS: tl.constexpr = GROUP * NUM_KV_HEADS
    split, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    splits += split * SPLIT_FIELDS
    entry, row, last = tl.load(splits), tl.load(splits + 1), tl.load(splits + 2)
    start, end, num_splits = tl.load(splits + 3), tl.load(splits + 4), tl.load(splits + 6)
    if num_splits == 0:
        wait_if_first(CHAINED)
        return

    end += (end == last).to(tl.int32)  # the last token is in the cache already
    page_ids = page_table + row.to(tl.int64) * page_table_stride
    cache += kv_head * PAGE_SIZE * HEAD_DIM
    firsts = start + tl.arange(0, 2 * BLOCK_TOKENS)
    prefetch_keys_and_values(
        cache, page_ids, firsts, firsts < end, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM, CHAINED
    )

    wait_for_inputs(CHAINED)
    let_next_start(CHAINED)  # this late, the next weights load while memory has little else to do
    lanes, channels = tl.program_id(1) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None], tl.arange(0, BLOCK_DIM)
    members, heads = tl.minimum(lanes // GROUP, width - 1), kv_head * GROUP + lanes % GROUP
    tokens, is_real, in_head = entry * width + members, lanes < width * GROUP, channels[None, :] < HEAD_DIM
    block = tl.load(queries + tokens * query_stride + heads * HEAD_DIM + channels[None, :], in_head, other=0.0)
    block, bits, first_draft = for_products(block, cache), tl.load(ancestors + tokens), last + 1 - num_draft_slots
    first_seen = tl.load(token_positions + tokens) + 1 - WINDOW

    # A lane may see nothing of a tile or of the whole split, and the difference of two infinities is NaN.
    peak = tl.full((BLOCK_LANES,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_LANES,), tl.float32)
    weighted = tl.zeros((BLOCK_LANES, BLOCK_DIM), tl.float32)
    for first in tl.range(start, end, BLOCK_TOKENS):
        slots = first + tl.arange(0, BLOCK_TOKENS)
        keys, values = load_keys_and_values(
            cache, page_ids, slots, slots < end, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
        )
        visible = (slots[None, :] < end) & is_ancestor(slots[None, :] - first_draft, bits)
        if WINDOW:
            visible &= slots[None, :] >= first_seen
        peak, total, weighted = attend(block, keys, values, visible, scale_log2, cap, peak, total, weighted)

    total = tl.maximum(total, 1e-30)
    weighted *= (value_scale / total)[:, None]
    if num_splits == 1:
        tl.store(outputs + (tokens * NUM_HEADS + heads) * HEAD_DIM + channels[None, :], weighted, is_real & in_head)
    else:
        places = (split * width + members) * NUM_HEADS + heads
        tl.store(partials + places * BLOCK_DIM + channels[None, :], weighted, is_real)
        tl.store(log_totals + places, (peak + tl.log2(total))[:, None], is_real)


@triton.jit
def _merge_tree_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    NUM_LANES: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`NUM_LANES` counts the heads of all of an entry's tokens."""
    let_next_start(CHAINED)
    split, first_lane = tl.program_id(0), tl.program_id(1) * GROUP
    splits += split * SPLIT_FIELDS
    entry, first_split, num_splits = tl.load(splits), tl.load(splits + 5), tl.load(splits + 6)
    if (split != first_split) | (num_splits <= 1):
        wait_if_first(CHAINED)
    else:
        wait_for_inputs(CHAINED)
        first = split * NUM_LANES + first_lane
        merged = merge_splits(
            partials + first * BLOCK_DIM, log_totals + first, num_splits, NUM_LANES, GROUP, BLOCK_GROUP, BLOCK_DIM
        )
        members, channels = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
        places = outputs + (entry * NUM_LANES + first_lane + members) * HEAD_DIM + channels
        tl.store(places, merged, (members < GROUP) & (channels < HEAD_DIM))


class TreeAttention:
    """Plans a step once, for all layers of a cache group."""

    def __init__(self, group: GroupBatch, tiles: DecodeTiles | None = None) -> None:
        self._group = group
        self._tiles = tiles or by_count(TILES_BY_ENTRIES, len(group.batch.entries))
        # The splits' window counts back from the last slot, and the first draft token needs all of its own.
        window = group.window and group.window + group.batch.num_draft_slots - 1
        self._splits, _ = plan_splits(replace(group, window=window), True, self._tiles)

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        """Returns [token, head, channel], undefined for padding."""
        group, batch, queries, num_splits = self._group, self._group.batch, rotated.queries, len(self._splits)
        num_tokens, num_heads, head_dim = queries.shape
        width, group_size = num_tokens // len(batch.entries), num_heads // group.num_kv_heads
        block_lanes = min(max(triton.next_power_of_2(width * group_size), LANES_PER_WARP), MAX_LANES)
        block_dim = block_dim_of(head_dim)
        block_tokens = FLOAT32_BLOCK_TOKENS if queries.itemsize == 4 else self._tiles.block_tokens
        outputs = queries.new_empty(queries.shape)
        log_totals = queries.new_empty(num_splits, width, num_heads, dtype=torch.float32)
        partials = log_totals.new_empty(*log_totals.shape, block_dim)
        key_scale, value_scale = rotated.kv_scales if cache.itemsize == 1 else KvScales()
        _tree_attention[(num_splits * group.num_kv_heads, triton.cdiv(width * group_size, block_lanes))](
            queries,
            fp8_argument(cache),
            outputs,
            partials,
            log_totals,
            group.page_table,
            self._splits,
            batch.ancestors,
            batch.positions,
            *scoring_arguments(rotated.scoring, head_dim, key_scale),
            value_scale,
            width,
            batch.num_draft_slots,
            queries.stride(0),
            group.page_table.stride(0),
            GROUP=group_size,
            NUM_KV_HEADS=group.num_kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=group.page_size,
            WINDOW=group.window,
            BLOCK_LANES=block_lanes,
            BLOCK_TOKENS=fit_tile(block_tokens, group.head_bytes),
            BLOCK_DIM=block_dim,
            num_warps=max(self._tiles.num_warps, block_lanes // LANES_PER_WARP),
            num_stages=self._tiles.num_stages,
            **chained(),
        )
        sizes = (width * num_heads, group_size, head_dim, triton.next_power_of_2(group_size), block_dim)
        _merge_tree_splits[(num_splits, width * group.num_kv_heads)](
            partials, log_totals, outputs, self._splits, *sizes, **chained()
        )
        return outputs
