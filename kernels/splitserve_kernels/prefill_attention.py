"""Causal attention for entries of several new tokens, over paged KV that already holds those tokens.

A small step has too few blocks of queries to fill the GPU. So there a block after a long prefix is cut into *splits* of
that prefix, as a decode is, and the last of them to finish merges them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import for_products
from splitserve_kernels.operands import GroupBatch, KvScales, Rotated
from splitserve_kernels.paged import (
    attend,
    block_dim_of,
    fit_tile,
    load_keys_and_values,
    locate_piece,
    scoring_arguments,
)

# A planned block of queries is: row, first token, that token's position, number of tokens; then the start and the end
# of its keys, and the first and the number of its splits.
BLOCK_FIELDS = tl.constexpr(8)
SPLIT_UNIT = tl.constexpr(512)  # of keys; a multiple of every tile's
MAX_SMALL_STEP_TOKENS = 256
NUM_SPARE_BLOCKS = 8
MAX_HEADS = 512  # of any layer that shares a plan


class PrefillTiles(NamedTuple):
    block_queries: int
    block_keys: int
    num_warps: int
    num_stages: int


DEFAULT_TILES = PrefillTiles(128, 64, 4, 3)
SMALL_STEP_TILES = PrefillTiles(64, 64, 4, 3)
# Products of float32 keep their operands in registers. For what spills, the driver takes memory for every thread that
# the GPU can hold: gigabytes, with the tiles above. `block_queries` is not used, as blocks are planned without a type.
FLOAT32_TILES = PrefillTiles(128, 32, 16, 1)


@triton.jit(do_not_specialize=["num_entries"])
def _plan_blocks(
    blocks: tl.tensor,
    rows: tl.tensor,
    token_starts: tl.tensor,
    lengths: tl.tensor,
    num_skipped: tl.tensor,
    num_entries: tl.tensor,
    NUM_SPARE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    entries = tl.arange(0, BLOCK_ENTRIES)
    inside = entries < num_entries
    ends = tl.load(token_starts + entries + 1, inside, other=0)
    num_new = ends - tl.load(token_starts + entries, inside, other=0)
    num_queries = tl.where(num_new > 1, num_new - tl.load(num_skipped + entries, inside, other=0), 0)
    num_blocks = tl.cdiv(num_queries, BLOCK_QUERIES)
    split_tokens, split_counts = 0, tl.full((BLOCK_ENTRIES,), 1, tl.int32)
    if NUM_SPARE:
        num_earlier = tl.load(lengths + entries, num_queries > 0, other=0) - num_queries
        split_tokens = tl.maximum(tl.cdiv(tl.sum(num_blocks * num_earlier), NUM_SPARE * SPLIT_UNIT), 1) * SPLIT_UNIT
        split_counts = tl.maximum(tl.cdiv(num_earlier, split_tokens), 1)
    entry, first_block = locate_piece(block, num_blocks * split_counts)
    num_splits = tl.max(tl.where(entries == entry, split_counts, 1))
    split = (block - first_block) % num_splits

    # Blocks count back from the entry's end. So the costliest starts first, and the short one is the cheapest.
    found = entry < num_entries
    num_after = (block - first_block) // num_splits * BLOCK_QUERIES
    num_left = tl.sum(tl.where(entries == entry, num_queries, 0)) - num_after
    size = tl.where(found, tl.minimum(num_left, BLOCK_QUERIES), 0)
    blocks += block * BLOCK_FIELDS
    tl.store(blocks, tl.load(rows + entry, found, other=0))
    tl.store(blocks + 1, tl.load(token_starts + entry + 1, found, other=0) - num_after - size)
    end = tl.load(lengths + entry, found, other=0) - num_after
    tl.store(blocks + 2, end - size)
    tl.store(blocks + 3, size)
    tl.store(blocks + 4, split * split_tokens)
    tl.store(blocks + 5, tl.where(split == num_splits - 1, end, (split + 1) * split_tokens))
    tl.store(blocks + 6, block - split)
    tl.store(blocks + 7, num_splits)


@triton.jit
def _merged(
    partials: tl.tensor, log_totals: tl.tensor, mask: tl.tensor, num_splits: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """The pointers are into the first split, and each has `LANES` queries. Loads bypass L1, which may be stale."""
    peak = tl.full(log_totals.shape, float("-inf"), tl.float32)
    total, weighted = tl.zeros(log_totals.shape, tl.float32), tl.zeros(partials.shape, tl.float32)
    for split in tl.range(num_splits, num_stages=1):
        logs = tl.load(log_totals + split * LANES, cache_modifier=".cg")
        part = tl.load(partials + split * LANES * partials.shape[1], mask, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, logs)
        weight, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, total, weighted = new_peak, total * decay + weight, weighted * decay + part * weight
    return weighted / total


@triton.jit
def _prefill_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    arrivals: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    value_scale: tl.tensor,
    query_stride: tl.tensor,
    page_table_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    head = tl.program_id(0) % NUM_HEADS
    blocks += tl.program_id(0) // NUM_HEADS * BLOCK_FIELDS
    row, first_token, first_position, size = (
        tl.load(blocks),
        tl.load(blocks + 1),
        tl.load(blocks + 2),
        tl.load(blocks + 3),
    )
    if arrivals is None:
        start, end = 0, first_position + size
    else:
        start, end = tl.multiple_of(tl.load(blocks + 4), SPLIT_UNIT), tl.load(blocks + 5)
    wait_for_inputs(CHAINED)
    if size == 0:
        return

    page_ids = page_table + row.to(tl.int64) * page_table_stride
    cache += head // (NUM_HEADS // NUM_KV_HEADS) * PAGE_SIZE * HEAD_DIM
    members, channels = tl.arange(0, BLOCK_QUERIES)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    tokens = (first_token + members).to(tl.int64)
    mask = (members < size) & (channels < HEAD_DIM)
    block = for_products(tl.load(queries + tokens * query_stride + head * HEAD_DIM + channels, mask, other=0.0), cache)

    # Within a window, a query may see nothing of the first tile, and the difference of two infinities is NaN.
    peak = tl.full((BLOCK_QUERIES,), -1e30 if WINDOW else float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    weighted = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    offsets = tl.arange(0, BLOCK_KEYS)
    if WINDOW:
        first_masked = tl.maximum(first_position + 1 - WINDOW, 0)
    else:
        first_masked = tl.minimum(first_position + 1, end) // BLOCK_KEYS * BLOCK_KEYS
        for first in tl.range(start, first_masked, BLOCK_KEYS):
            keys, values = load_keys_and_values(
                cache, page_ids, first + offsets, offsets >= 0, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
            )
            peak, total, weighted = attend(block, keys, values, None, scale_log2, cap, peak, total, weighted)
    for first in tl.range(first_masked, end, BLOCK_KEYS):
        positions = first + offsets
        keys, values = load_keys_and_values(
            cache, page_ids, positions, positions < end, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
        )
        visible = positions[None, :] <= first_position + members
        if WINDOW:
            visible &= positions[None, :] > first_position + members - WINDOW
        peak, total, weighted = attend(block, keys, values, visible, scale_log2, cap, peak, total, weighted)
    outputs += (tokens * NUM_HEADS + head) * HEAD_DIM + channels
    weighted *= (value_scale / total)[:, None]
    if arrivals is not None:
        first_split, num_splits = tl.load(blocks + 6) * NUM_HEADS + head, tl.load(blocks + 7)
        if num_splits > 1:
            own, firsts = tl.program_id(0) * BLOCK_QUERIES + members, first_split * BLOCK_QUERIES + members
            tl.store(partials + own * BLOCK_DIM + channels, weighted, mask)
            tl.store(log_totals + own, (peak + tl.log2(total))[:, None])
            tl.debug_barrier()  # one thread counts the arrival, after every thread's stores
            if tl.atomic_add(arrivals + first_split, 1, sem="acq_rel") == num_splits - 1:
                tl.store(arrivals + first_split, 0)  # for the next layer
                sources = partials + firsts * BLOCK_DIM + channels
                merged = _merged(sources, log_totals + firsts, mask, num_splits, NUM_HEADS * BLOCK_QUERIES)
                tl.store(outputs, merged, mask)
            return
    tl.store(outputs, weighted, mask)


def plan_blocks(
    group: GroupBatch, block_queries: int, num_skipped: torch.Tensor | None = None, num_spare: int = 0
) -> torch.Tensor:
    """Splits may take `num_spare` more blocks."""
    entries = group.batch.entries
    num_blocks = entries.num_tokens // block_queries + entries.max_prefills + num_spare
    blocks = entries.rows.new_empty(num_blocks, BLOCK_FIELDS.value)
    _plan_blocks[(len(blocks),)](
        blocks,
        entries.rows,
        entries.token_starts,
        group.batch.lengths,
        torch.zeros_like(entries.rows) if num_skipped is None else num_skipped,
        len(entries),
        NUM_SPARE=num_spare,
        BLOCK_QUERIES=block_queries,
        BLOCK_ENTRIES=triton.next_power_of_2(group.page_table.shape[0]),
    )
    return blocks


class PrefillAttention:
    """Plans a step once, for all layers of a cache group.

    `num_skipped`, [entry], leaves out that many leading tokens of each entry, for another backend to take.
    """

    def __init__(
        self, group: GroupBatch, num_skipped: torch.Tensor | None = None, tiles: PrefillTiles | None = None
    ) -> None:
        self._group = group
        splits = group.batch.entries.num_tokens <= MAX_SMALL_STEP_TOKENS and not group.window
        self._tiles = tiles or (SMALL_STEP_TILES if splits else DEFAULT_TILES)
        self._block_queries = fit_tile(self._tiles.block_queries, group.head_bytes)
        self._blocks = plan_blocks(group, self._block_queries, num_skipped, NUM_SPARE_BLOCKS if splits else 0)
        # Zeroed with the plan: a draft's layers may first use them in a graph that some steps do not replay.
        self._arrivals = self._blocks.new_zeros(len(self._blocks) * MAX_HEADS) if splits else None

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        """Returns [token, head, channel], undefined for the tokens that the plan leaves out."""
        group, queries = self._group, rotated.queries
        _, num_heads, head_dim = queries.shape
        outputs, tiles = queries.new_empty(queries.shape), FLOAT32_TILES if queries.itemsize == 4 else self._tiles
        key_scale, value_scale = rotated.kv_scales if cache.itemsize == 1 else KvScales()
        _prefill_attention[(len(self._blocks) * num_heads,)](
            queries,
            fp8_argument(cache),
            outputs,
            group.page_table,
            self._blocks,
            *self._scratch_for(num_heads, head_dim),
            *scoring_arguments(rotated.scoring, head_dim, key_scale),
            value_scale,
            queries.stride(0),
            group.page_table.stride(0),
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=group.num_kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=group.page_size,
            WINDOW=group.window,
            BLOCK_QUERIES=self._block_queries,
            BLOCK_KEYS=fit_tile(tiles.block_keys, group.head_bytes),
            BLOCK_DIM=block_dim_of(head_dim),
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            **chained(),
        )
        return outputs

    def _scratch_for(self, num_heads: int, head_dim: int) -> tuple[torch.Tensor | None, ...]:
        """For each program: a count of arrivals, its results, and their log2 weights."""
        if self._arrivals is None:
            return None, None, None
        assert num_heads <= MAX_HEADS
        shape = len(self._blocks) * num_heads, self._block_queries
        log_totals = self._blocks.new_empty(shape, dtype=torch.float32)
        return self._arrivals, log_totals.new_empty(*shape, block_dim_of(head_dim)), log_totals
