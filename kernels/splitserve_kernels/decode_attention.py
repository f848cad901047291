"""Attention for one new token per entry, over paged KV. RoPE and the token's own KV write are part of the kernel.

It is bound by reading KV. So the query heads of a KV head share one product, and a step's sequences are cut into
*splits* of equal length, enough to fill the GPU whether the batch is one long sequence or hundreds of unequal ones.
Whichever split of a sequence finishes last merges them all, which saves a launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import (
    chained,
    let_next_start,
    num_multiprocessors,
    wait_for_inputs,
    wait_if_first,
)
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import for_products, store_kv
from splitserve_kernels.operands import GroupBatch, Rotary
from splitserve_kernels.paged import (
    attend,
    attend_to_fp8,
    block_dim_of,
    capped,
    fit_tile,
    key_offsets,
    load_keys_and_values,
    locate_piece,
    prefetch_keys_and_values,
    scoring_arguments,
)
from splitserve_kernels.rope import load_rotated, load_rotation, rotary_arguments
from splitserve_kernels.tuning import by_count

# A planned split is: entry, row, new token's position, start, end, the entry's first split, its number of splits.
SPLIT_FIELDS = tl.constexpr(8)
SPLITS_PER_MERGE = tl.constexpr(8)


class DecodeTiles(NamedTuple):
    block_tokens: int
    min_split_tokens: int
    programs_per_multiprocessor: int
    num_warps: int
    num_stages: int


# For up to so many entries, as measured by `benchmarks/tune_attention.py`.
TILES_BY_ENTRIES = {
    1: DecodeTiles(32, 32, 3, 1, 3),
    8: DecodeTiles(32, 32, 4, 1, 3),
    16: DecodeTiles(32, 64, 2, 1, 5),
    48: DecodeTiles(32, 64, 3, 1, 7),
    256: DecodeTiles(32, 64, 4, 1, 7),
}
FP8_TILES_BY_ENTRIES = {
    1: DecodeTiles(32, 32, 4, 1, 3),
    16: DecodeTiles(32, 64, 8, 1, 3),
    48: DecodeTiles(32, 64, 6, 1, 5),
    256: DecodeTiles(64, 64, 1, 2, 3),
}


@triton.jit(do_not_specialize=["num_entries", "max_tokens", "num_even_splits", "min_split_tokens"])
def _plan_splits(
    splits: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    token_starts: tl.tensor,
    lengths: tl.tensor,
    num_entries: tl.tensor,
    max_tokens: tl.tensor,
    num_even_splits: tl.tensor,
    min_split_tokens: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    split = tl.program_id(0)
    entries = tl.arange(0, BLOCK_ENTRIES)
    inside = entries < num_entries
    num_new = tl.load(token_starts + entries + 1, inside, other=0) - tl.load(token_starts + entries, inside, other=0)
    included = (num_new > 0) & (num_new <= max_tokens)
    num_cached = tl.load(lengths + entries, included, other=1) - 1
    num_seen = tl.minimum(num_cached, WINDOW - 1) if WINDOW else num_cached
    split_tokens = tl.maximum(tl.cdiv(tl.sum(num_seen), num_even_splits * min_split_tokens), 1) * min_split_tokens
    counts = tl.where(included, tl.maximum(tl.cdiv(num_seen, split_tokens), 1), 0)

    entry, first_split = locate_piece(split, counts)
    position = tl.sum(tl.where(entries == entry, num_cached, 0))
    start = (split - first_split) * split_tokens
    if WINDOW:
        start += tl.maximum(position - (WINDOW - 1), 0)
    splits += split * SPLIT_FIELDS
    tl.store(splits, entry)
    tl.store(splits + 1, tl.load(rows + entry, entry < num_entries, other=0))
    tl.store(splits + 2, position)
    tl.store(splits + 3, start)
    tl.store(splits + 4, tl.minimum(start + split_tokens, position))
    tl.store(splits + 5, first_split)
    tl.store(splits + 6, tl.sum(tl.where(entries == entry, counts, 0)))
    for head in tl.static_range(NUM_KV_HEADS):
        tl.store(arrivals + split * NUM_KV_HEADS + head, 0)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    num_splits: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """The pointers are at the group's first head in the entry's first split. Loads bypass L1, which may be stale."""
    members = tl.minimum(tl.arange(0, BLOCK_GROUP), GROUP - 1)[None, :]
    peak = tl.full((BLOCK_GROUP,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_GROUP,), tl.float32)
    weighted = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32)
    for first in tl.range(0, num_splits, SPLITS_PER_MERGE, num_stages=1):
        splits = first + tl.arange(0, SPLITS_PER_MERGE)[:, None]
        heads, present = splits * NUM_HEADS + members, splits < num_splits
        logs = tl.load(log_totals + heads, present, other=float("-inf"), cache_modifier=".cg")
        offsets = heads[:, :, None] * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, None, :]
        parts = tl.load(partials + offsets, present[:, :, None], other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
        weighted = weighted * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
    return weighted / total[:, None]


@triton.jit
def _decode_attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    page_table: tl.tensor,
    splits: tl.tensor,
    arrivals: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    cos_sin: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    eps: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    page_table_stride: tl.tensor,
    GROUP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    START_ALIGNMENT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    NUM_HEADS: tl.constexpr = GROUP * NUM_KV_HEADS
    VALUES: tl.constexpr = NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM  # from a key to its value
    BLOCK_QUERIES: tl.constexpr = max(BLOCK_GROUP, 16)  # the smallest product that the tensor cores take
    split, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    splits += split * SPLIT_FIELDS
    entry, row, position = tl.load(splits), tl.load(splits + 1), tl.load(splits + 2)
    start, end = tl.multiple_of(tl.load(splits + 3), START_ALIGNMENT), tl.load(splits + 4)
    first_split, num_splits = tl.load(splits + 5), tl.load(splits + 6)
    if num_splits == 0:
        wait_if_first(CHAINED)
        return

    page_ids = page_table + row.to(tl.int64) * page_table_stride
    cache += kv_head * PAGE_SIZE * HEAD_DIM
    tokens = tl.arange(0, BLOCK_TOKENS)
    prefetch_keys_and_values(
        cache, page_ids, start + tokens, start + tokens < end, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM, CHAINED
    )
    is_last = end == position
    new_slot = cache + key_offsets(page_ids, position, is_last, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE)
    cos_sin += position.to(tl.int64) * HEAD_DIM
    query_rotation = load_rotation(cos_sin, query_gains, HEAD_DIM, BLOCK_DIM)
    key_rotation = load_rotation(cos_sin, key_gains, HEAD_DIM, BLOCK_DIM)

    wait_for_inputs(CHAINED)
    qkv += entry * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM
    members, channels = tl.arange(0, BLOCK_QUERIES)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    heads, in_head = kv_head * GROUP + members, channels < HEAD_DIM
    in_group = (members < GROUP) & in_head
    queries = load_rotated(qkv + heads * HEAD_DIM, in_group, query_rotation, eps, HEAD_DIM, BLOCK_DIM)
    new_key = load_rotated(qkv + (NUM_HEADS + kv_head) * HEAD_DIM, in_head, key_rotation, eps, HEAD_DIM, BLOCK_DIM)
    new_value = tl.load(qkv + (NUM_HEADS + NUM_KV_HEADS + kv_head) * HEAD_DIM + channels, in_head, other=0.0)
    if is_last:
        new_key = store_kv(new_slot + channels, new_key, in_head, key_scale)
        new_value = store_kv(new_slot + VALUES + channels, new_value, in_head, value_scale)

    # The last split starts its softmax from the new token, so it need not read back what it has just written.
    new_score = capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1), cap) * scale_log2
    peak = tl.where(is_last, new_score, float("-inf"))
    total = tl.where(is_last, 1.0, tl.zeros((BLOCK_QUERIES,), tl.float32))
    weighted = total[:, None] * new_value.to(tl.float32)
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        peak, total, weighted = attend_to_fp8(
            for_products(queries, cache), cache, page_ids, start, end, scale_log2, key_scale, cap, peak, total,
            weighted / value_scale, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_TOKENS,
        )  # fmt: skip
        weighted *= value_scale
    else:
        for first in tl.range(start, end, BLOCK_TOKENS):
            present = first + tokens < end
            keys, values = load_keys_and_values(
                cache, page_ids, first + tokens, present, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
            )
            peak, total, weighted = attend(
                queries, keys, values, present[None, :], scale_log2, cap, peak, total, weighted
            )

    outputs += entry * NUM_HEADS * HEAD_DIM
    if num_splits == 1:
        tl.store(outputs + heads * HEAD_DIM + channels, weighted / total[:, None], in_group)
        return

    tl.store(partials + (split * NUM_HEADS + heads) * BLOCK_DIM + channels, weighted / total[:, None], members < GROUP)
    tl.store(log_totals + split * NUM_HEADS + heads, (peak + tl.log2(total))[:, None], members < GROUP)
    tl.debug_barrier()  # one thread counts the arrival, after every thread's stores
    arrivals += first_split * NUM_KV_HEADS + kv_head
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == num_splits - 1:
        tl.store(arrivals, 0)  # for the next layer
        first_head = first_split * NUM_HEADS + kv_head * GROUP
        merged = merge_splits(
            partials + first_head * BLOCK_DIM,
            log_totals + first_head,
            num_splits,
            NUM_HEADS,
            GROUP,
            BLOCK_GROUP,
            BLOCK_DIM,
        )
        merged_members = tl.arange(0, BLOCK_GROUP)[:, None]
        merged_heads = outputs + (kv_head * GROUP + merged_members) * HEAD_DIM
        tl.store(merged_heads + channels, merged, (merged_members < GROUP) & in_head)


def plan_splits(group: GroupBatch, every_entry: bool, tiles: DecodeTiles) -> tuple[torch.Tensor, torch.Tensor]:
    """The splits, and for each a count of arrivals per KV head."""
    entries = group.batch.entries
    num_entries = len(entries) if every_entry else entries.max_decodes
    num_even_splits = max(tiles.programs_per_multiprocessor * num_multiprocessors() // group.num_kv_heads, 1)
    num_splits = num_even_splits + num_entries  # each entry can leave one short split over
    splits = entries.rows.new_empty(num_splits, SPLIT_FIELDS.value)
    arrivals = entries.rows.new_empty(num_splits, group.num_kv_heads)
    _plan_splits[(num_splits,)](
        splits,
        arrivals,
        entries.rows,
        entries.token_starts,
        group.batch.lengths,
        num_entries,
        entries.num_tokens if every_entry else 1,
        num_even_splits,
        tiles.min_split_tokens,
        NUM_KV_HEADS=group.num_kv_heads,
        WINDOW=group.window,
        BLOCK_ENTRIES=triton.next_power_of_2(max(group.page_table.shape[0], num_entries)),
    )
    return splits, arrivals


class DecodeAttention:
    """Plans a step once, for all layers of a cache group.

    It covers the entries of one token or, with `every_entry`, the last token of each entry.
    """

    def __init__(self, group: GroupBatch, every_entry: bool, tiles: DecodeTiles | None = None) -> None:
        entries = group.batch.entries
        num_entries = len(entries) if every_entry else entries.max_decodes
        self._group = group
        self._tiles = tiles or by_count(FP8_TILES_BY_ENTRIES if group.is_fp8 else TILES_BY_ENTRIES, num_entries)
        self._splits, self._arrivals = plan_splits(group, every_entry, self._tiles)
        self._num_splits = len(self._splits)

    def __call__(self, qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, outputs: torch.Tensor) -> None:
        """`qkv` (as for `rotate_and_store`) and `outputs` are contiguous, [entry, head, channel]."""
        group, tiles = self._group, self._tiles
        _, num_heads, head_dim = outputs.shape
        block_dim = block_dim_of(head_dim)
        _decode_attention[(self._num_splits * group.num_kv_heads,)](
            qkv,
            fp8_argument(cache),
            outputs,
            group.page_table,
            self._splits,
            self._arrivals,
            qkv.new_empty(self._num_splits, num_heads, block_dim, dtype=torch.float32),
            qkv.new_empty(self._num_splits, num_heads, dtype=torch.float32),
            *rotary_arguments(rotary),
            *rotary.kv_scales,
            *scoring_arguments(rotary.scoring, head_dim),
            group.page_table.stride(0),
            GROUP=num_heads // group.num_kv_heads,
            NUM_KV_HEADS=group.num_kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=group.page_size,
            START_ALIGNMENT=1 if group.window else 16,
            BLOCK_GROUP=triton.next_power_of_2(num_heads // group.num_kv_heads),
            BLOCK_TOKENS=fit_tile(tiles.block_tokens, group.head_bytes),
            BLOCK_DIM=block_dim,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            **chained(),
        )
