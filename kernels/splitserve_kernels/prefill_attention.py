"""Causal attention for entries of several new tokens, over paged KV that already holds those tokens."""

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

# A planned block of queries is: row, first token, that token's position, number of tokens.
BLOCK_FIELDS = tl.constexpr(4)


class PrefillTiles(NamedTuple):
    block_queries: int
    block_keys: int
    num_warps: int
    num_stages: int


DEFAULT_TILES = PrefillTiles(128, 64, 4, 3)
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
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    entries = tl.arange(0, BLOCK_ENTRIES)
    inside = entries < num_entries
    ends = tl.load(token_starts + entries + 1, inside, other=0)
    num_new = ends - tl.load(token_starts + entries, inside, other=0)
    num_queries = tl.where(num_new > 1, num_new - tl.load(num_skipped + entries, inside, other=0), 0)
    entry, first_block = locate_piece(block, tl.cdiv(num_queries, BLOCK_QUERIES))

    # Blocks count back from the entry's end. So the costliest starts first, and the short one is the cheapest.
    found = entry < num_entries
    num_after = (block - first_block) * BLOCK_QUERIES
    num_left = tl.sum(tl.where(entries == entry, num_queries, 0)) - num_after
    size = tl.where(found, tl.minimum(num_left, BLOCK_QUERIES), 0)
    blocks += block * BLOCK_FIELDS
    tl.store(blocks, tl.load(rows + entry, found, other=0))
    tl.store(blocks + 1, tl.load(token_starts + entry + 1, found, other=0) - num_after - size)
    tl.store(blocks + 2, tl.load(lengths + entry, found, other=0) - num_after - size)
    tl.store(blocks + 3, size)


@triton.jit
def _prefill_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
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
        first_masked = (first_position + 1) // BLOCK_KEYS * BLOCK_KEYS
        for first in tl.range(0, first_masked, BLOCK_KEYS):
            keys, values = load_keys_and_values(
                cache, page_ids, first + offsets, offsets >= 0, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
            )
            peak, total, weighted = attend(block, keys, values, None, scale_log2, cap, peak, total, weighted)
    for first in tl.range(first_masked, first_position + size, BLOCK_KEYS):
        positions = first + offsets
        keys, values = load_keys_and_values(
            cache, page_ids, positions, positions < first_position + size, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
        )
        visible = positions[None, :] <= first_position + members
        if WINDOW:
            visible &= positions[None, :] > first_position + members - WINDOW
        peak, total, weighted = attend(block, keys, values, visible, scale_log2, cap, peak, total, weighted)
    outputs += (tokens * NUM_HEADS + head) * HEAD_DIM + channels
    tl.store(outputs, weighted * (value_scale / total)[:, None], mask)


def plan_blocks(group: GroupBatch, block_queries: int, num_skipped: torch.Tensor | None = None) -> torch.Tensor:
    entries = group.batch.entries
    blocks = entries.rows.new_empty(entries.num_tokens // block_queries + entries.max_prefills, BLOCK_FIELDS.value)
    _plan_blocks[(len(blocks),)](
        blocks,
        entries.rows,
        entries.token_starts,
        group.batch.lengths,
        torch.zeros_like(entries.rows) if num_skipped is None else num_skipped,
        len(entries),
        BLOCK_QUERIES=block_queries,
        BLOCK_ENTRIES=triton.next_power_of_2(group.page_table.shape[0]),
    )
    return blocks


class PrefillAttention:
    """Plans a step once, for all layers of a cache group.

    `num_skipped`, [entry], leaves out that many leading tokens of each entry, for another backend to take.
    """

    def __init__(
        self, group: GroupBatch, num_skipped: torch.Tensor | None = None, tiles: PrefillTiles = DEFAULT_TILES
    ) -> None:
        self._group = group
        self._tiles = tiles
        self._block_queries = fit_tile(tiles.block_queries, group.head_bytes)
        self._blocks = plan_blocks(group, self._block_queries, num_skipped)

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
