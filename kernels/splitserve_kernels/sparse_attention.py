"""Double sparsity: each query head estimates its scores from a few channels, and attends to the best tokens alone.

Three launches estimate, choose and attend. Their grids and buffers follow from the number of entries and from the
page table's width, never from a length, so graphs can hold them. None of them is chained.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch.nn import functional

from splitserve_kernels.chaining import num_multiprocessors
from splitserve_kernels.decode_attention import DecodeAttention
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import widen
from splitserve_kernels.fp8_cache_twin import indexable
from splitserve_kernels.operands import GroupBatch, KvScales, Labels, Rotated
from splitserve_kernels.paged import attend, block_dim_of, fit_tile, load_keys_and_values, scoring_arguments

BLOCK_LABELS, BLOCK_RANKS, BLOCK_KEYS = 128, 4096, 64
PROGRAMS_PER_MULTIPROCESSOR, MIN_SPLITS = 8, 8  # of the estimates
MIN_PRODUCT = tl.constexpr(16)  # the smallest size that the tensor cores take
# Each head needs room for an estimate at every position of the context. So entries take turns at this much.
MAX_SCRATCH_BYTES = 512 * 2**20


@triton.jit
def _copy_labels(
    cache: tl.tensor,
    labels: tl.tensor,
    channels: tl.tensor,
    slots: tl.tensor,
    label_slots: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LABEL_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, label_slot = tl.load(slots + tl.program_id(0)), tl.load(label_slots + tl.program_id(0))
    if slot < 0:
        return
    indices = tl.arange(0, BLOCK)
    heads, inside = indices // LABEL_DIM, indices < NUM_KV_HEADS * LABEL_DIM
    keys = (slot.to(tl.int64) // PAGE_SIZE * 2 * NUM_KV_HEADS + heads) * PAGE_SIZE + slot % PAGE_SIZE
    places = (label_slot.to(tl.int64) // PAGE_SIZE * NUM_KV_HEADS + heads) * PAGE_SIZE + label_slot % PAGE_SIZE
    heavy = tl.load(cache + keys * HEAD_DIM + tl.load(channels + indices, inside, other=0), inside)
    tl.store(labels + places * LABEL_DIM + indices % LABEL_DIM, heavy, inside)


@triton.jit
def _rank_of(estimates: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """Integers in the order of the floats of their width. Counting those ends right even among NaNs."""
    if RANK.primitive_bitwidth == 16:
        estimates = estimates.to(tl.float16)
    bits = estimates.to(RANK, bitcast=True).to(tl.int32)
    return tl.where(bits < 0, -(bits & ((1 << (RANK.primitive_bitwidth - 1)) - 1)), bits).to(RANK)


@triton.jit(do_not_specialize=["first_entry"])
def _estimate_scores(
    queries: tl.tensor,
    labels: tl.tensor,
    channels: tl.tensor,
    ranks: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    first_entry: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    page_table_stride: tl.tensor,
    rank_stride: tl.tensor,
    GROUP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LABEL_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    start, kv_head, entry = tl.program_id(0) * BLOCK_TOKENS, tl.program_id(1), first_entry + tl.program_id(2)
    length = tl.load(lengths + entry)
    if start >= length:
        return
    page_ids = page_table + tl.load(rows + entry).to(tl.int64) * page_table_stride
    members, places = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    heads, in_label = kv_head * GROUP + members, places < LABEL_DIM
    heavy = tl.load(channels + kv_head * LABEL_DIM + places, in_label, other=0)
    block = tl.load(queries + entry * query_stride + heads * HEAD_DIM + heavy, (members < GROUP) & in_label, other=0.0)
    ranks += (tl.program_id(2) * GROUP * NUM_KV_HEADS + heads).to(tl.int64) * rank_stride
    for first in tl.range(start, length, tl.num_programs(0) * BLOCK_TOKENS):
        positions = first + tl.arange(0, BLOCK_TOKENS)
        present = positions < length
        pages = tl.load(page_ids + positions // PAGE_SIZE, present, other=0).to(tl.int64)
        offsets = ((pages * NUM_KV_HEADS + kv_head) * PAGE_SIZE + positions % PAGE_SIZE) * LABEL_DIM
        tile = tl.load(labels + offsets[:, None] + places, present[:, None] & in_label, other=0.0)
        estimates = tl.dot(block, widen(tile, block.dtype).T, input_precision="ieee") * scale
        mask = (members < GROUP) & present[None, :]
        tl.store(ranks + positions[None, :], _rank_of(estimates, ranks.dtype.element_ty), mask)


@triton.jit
def _find_last_rank(ranks: tl.tensor, length: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The lowest of the `count` highest ranks, and how many lie above it. Each pass settles two of its bits."""
    NUM_BITS: tl.constexpr = ranks.dtype.element_ty.primitive_bitwidth
    LOWEST: tl.constexpr = -(1 << (NUM_BITS - 1))
    last, step = tl.full((), LOWEST, tl.int32), tl.full((), 1 << (NUM_BITS - 2), tl.int32)
    num_above = tl.zeros((), tl.int32)
    for _ in range(NUM_BITS // 2):
        lows, middles, highs = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
        for first in tl.range(0, length, BLOCK):
            positions = first + tl.arange(0, BLOCK)
            tile = tl.load(ranks + positions, positions < length, other=LOWEST).to(tl.int32)
            lows += (tile >= last + step).to(tl.int32)
            middles += (tile >= last + step + step).to(tl.int32)
            highs += (tile >= last + step + step + step).to(tl.int32)
        low, middle, high = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        num_above = tl.where(
            low < count, low, tl.where(middle < count, middle, tl.where(high < count, high, num_above))
        )
        last += tl.where(low >= count, step, 0)
        last += tl.where(middle >= count, step, 0)
        last += tl.where(high >= count, step, 0)
        step >>= 2
    return last, num_above


@triton.jit(do_not_specialize=["first_entry", "budget"])
def _choose_tokens(
    ranks: tl.tensor,
    chosen: tl.tensor,
    lengths: tl.tensor,
    first_entry: tl.tensor,
    budget: tl.tensor,
    rank_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    length = tl.load(lengths + first_entry + tl.program_id(1))
    if length == 0:
        return
    head = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    ranks += head * rank_stride
    chosen += head * budget
    count = tl.minimum(length, budget)
    last, next_tied = _find_last_rank(ranks, length, count, BLOCK)
    next_above = tl.zeros((), tl.int32)
    # Those above the last rank come first. The earliest of those that share it fill the rest.
    for first in tl.range(0, length, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        present = positions < length
        tile = tl.load(ranks + positions, present, other=0).to(tl.int32)
        above, tied = (present & (tile > last)).to(tl.int32), (present & (tile == last)).to(tl.int32)
        places = tl.where(above > 0, next_above + tl.cumsum(above, 0), next_tied + tl.cumsum(tied, 0)) - 1
        tl.store(chosen + places, positions, (above + tied > 0) & (places < count))
        next_above += tl.sum(above)
        next_tied += tl.sum(tied)


@triton.jit(do_not_specialize=["first_entry", "budget"])
def _attend_to_chosen(
    queries: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    outputs: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    first_entry: tl.tensor,
    budget: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    value_scale: tl.tensor,
    query_stride: tl.tensor,
    page_table_stride: tl.tensor,
    GROUP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head, entry = tl.program_id(0), first_entry + tl.program_id(1)
    count = tl.minimum(tl.load(lengths + entry), budget)
    if count == 0:
        return
    page_ids = page_table + tl.load(rows + entry).to(tl.int64) * page_table_stride
    cache += head // GROUP * PAGE_SIZE * HEAD_DIM
    chosen += (tl.program_id(1) * GROUP * NUM_KV_HEADS + head).to(tl.int64) * budget
    members, channels = tl.arange(0, MIN_PRODUCT)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    offsets, mask = (head + members) * HEAD_DIM + channels, (members == 0) & (channels < HEAD_DIM)
    block = tl.load(queries + entry * query_stride + offsets, mask, other=0.0)
    peak, total = tl.full((MIN_PRODUCT,), float("-inf"), tl.float32), tl.zeros((MIN_PRODUCT,), tl.float32)
    weighted = tl.zeros((MIN_PRODUCT, BLOCK_DIM), tl.float32)
    for first in tl.range(0, count, BLOCK_TOKENS):
        places = first + tl.arange(0, BLOCK_TOKENS)
        present = places < count
        positions = tl.load(chosen + places, present, other=0)
        keys, values = load_keys_and_values(
            cache, page_ids, positions, present, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
        )
        peak, total, weighted = attend(block, keys, values, present[None, :], scale_log2, cap, peak, total, weighted)
    outputs += entry * GROUP * NUM_KV_HEADS * HEAD_DIM
    tl.store(outputs + offsets, weighted * (value_scale / total)[:, None], mask)


def plan_dense_remainder(group: GroupBatch, every_entry: bool, sparse_lengths: torch.Tensor) -> DecodeAttention:
    """Dense decoding for the entries whose `sparse_lengths` are 0. To its plan, the others have no token."""
    entries = group.batch.entries
    num_new = entries.token_starts.diff() * (sparse_lengths == 0)
    entries = replace(entries, token_starts=functional.pad(num_new.cumsum(0, dtype=torch.int32), (1, 0)))
    return DecodeAttention(replace(group, batch=replace(group.batch, entries=entries)), every_entry)


def copy_labels(cache: torch.Tensor, group: GroupBatch, labels: Labels) -> None:
    """From the stored keys of the tokens that have a slot, bit for bit."""
    _copy_labels[(len(group.slots),)](
        indexable(cache),
        indexable(labels.pages),
        labels.channels,
        group.slots,
        labels.slots,
        NUM_KV_HEADS=group.num_kv_heads,
        HEAD_DIM=cache.shape[-1],
        LABEL_DIM=labels.channels.shape[1],
        PAGE_SIZE=group.page_size,
        BLOCK=triton.next_power_of_2(labels.channels.numel()),
        num_warps=2,
    )


def attend_sparsely(
    rotated: Rotated,
    cache: torch.Tensor,
    group: GroupBatch,
    labels: Labels,
    lengths: torch.Tensor,
    budget: int,
    outputs: torch.Tensor,
) -> None:
    """Each head of an entry of one token attends to the best `budget` of its first `lengths` tokens.

    `outputs` is contiguous, [entry, head, channel]. An entry whose length is 0 keeps what it has there.
    """
    queries, rows, (_, num_heads, head_dim) = rotated.queries, group.batch.entries.rows, outputs.shape
    num_entries, max_length = group.batch.entries.max_decodes, group.page_table.shape[1] * group.page_size
    budget, label_dim = min(budget, max_length), labels.channels.shape[1]
    rank_type = torch.int32 if queries.itemsize == 4 else torch.int16
    entry_bytes = num_heads * (max_length * rank_type.itemsize + budget * rows.itemsize)
    turn = max(min(MAX_SCRATCH_BYTES // entry_bytes, num_entries), 1)
    ranks, chosen = (
        rows.new_empty(turn, num_heads, max_length, dtype=rank_type),
        rows.new_empty(turn, num_heads, budget),
    )
    key_scale, value_scale = rotated.kv_scales if group.is_fp8 else KvScales()
    block_labels = fit_tile(BLOCK_LABELS, label_dim * queries.itemsize)
    num_splits = max(PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors() // (turn * group.num_kv_heads), MIN_SPLITS)
    sizes = {
        "GROUP": num_heads // group.num_kv_heads,
        "NUM_KV_HEADS": group.num_kv_heads,
        "HEAD_DIM": head_dim,
        "PAGE_SIZE": group.page_size,
    }
    for first in range(0, num_entries, turn):
        count = min(turn, num_entries - first)
        _estimate_scores[(min(num_splits, triton.cdiv(max_length, block_labels)), group.num_kv_heads, count)](
            queries,
            fp8_argument(labels.pages),
            labels.channels,
            ranks,
            labels.page_table,
            rows,
            lengths,
            first,
            (rotated.scoring.scale or head_dim**-0.5) * key_scale,
            queries.stride(0),
            labels.page_table.stride(0),
            max_length,
            LABEL_DIM=label_dim,
            BLOCK_GROUP=max(triton.next_power_of_2(sizes["GROUP"]), MIN_PRODUCT.value),
            BLOCK_TOKENS=block_labels,
            BLOCK_DIM=block_dim_of(label_dim),
            **sizes,
        )
        _choose_tokens[(num_heads, count)](
            ranks, chosen, lengths, first, budget, max_length, BLOCK=BLOCK_RANKS, num_warps=8
        )
        _attend_to_chosen[(num_heads, count)](
            queries,
            fp8_argument(cache),
            chosen,
            outputs,
            group.page_table,
            rows,
            lengths,
            first,
            budget,
            *scoring_arguments(rotated.scoring, head_dim, key_scale),
            value_scale,
            queries.stride(0),
            group.page_table.stride(0),
            BLOCK_TOKENS=fit_tile(BLOCK_KEYS, group.head_bytes),
            BLOCK_DIM=block_dim_of(head_dim),
            **sizes,
        )
