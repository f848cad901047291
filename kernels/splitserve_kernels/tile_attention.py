"""Cross-attention from text to the tiles of its row's pictures.

The query heads of a KV head share one product. Prompts go in blocks of tokens. Entries of one token are too few to fill
the GPU, so their keys are dealt out among several *splits*, whose results are merged.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from splitserve_kernels.chaining import num_multiprocessors
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import for_products
from splitserve_kernels.operands import GroupBatch, Scoring, Sights
from splitserve_kernels.paged import attend, block_dim_of, fit_tile, load_keys_and_values, scoring_arguments
from splitserve_kernels.prefill_attention import plan_blocks

BLOCK_TOKENS = 16
BLOCK_KEYS = 64
MAX_SPLITS = 16
PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _tile_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    blocks: tl.tensor,
    page_table: tl.tensor,
    tile_counts: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    min_tiles: tl.tensor,
    scale_log2: tl.tensor,
    tile_stride: tl.tensor,
    block_stride: tl.tensor,
    page_table_stride: tl.tensor,
    tile_counts_stride: tl.tensor,
    GROUP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PICTURE_TOKENS: tl.constexpr,
    TILE_PATCHES: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    kv_head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    blocks += tl.program_id(0) * block_stride
    row, first_token, size = tl.load(blocks).to(tl.int64), tl.load(blocks + 1), tl.load(blocks + 3)
    if size == 0:
        return

    members, channels = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    is_real, tokens = members < size * GROUP, first_token + tl.minimum(members // GROUP, size - 1)
    heads = (tokens.to(tl.int64) * NUM_KV_HEADS + kv_head) * GROUP + members % GROUP
    block = tl.load(queries + heads[:, None] * HEAD_DIM + channels, channels < HEAD_DIM, other=0.0)
    block = for_products(block, cache)
    first, end, least = tl.load(firsts + tokens), tl.load(ends + tokens), tl.load(min_tiles + tokens)
    page_ids = page_table + row * page_table_stride
    cache += kv_head * PAGE_SIZE * HEAD_DIM

    # A query may see nothing of a tile, and the difference of two infinities is NaN.
    peak = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    weighted = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for picture in range(tl.min(first), tl.max(end)):
        own_tiles = tl.maximum(tl.load(tile_counts + row * tile_counts_stride + picture), least)
        num_tiles = tl.where((first <= picture) & (picture < end), own_tiles, 0)
        for tile in range(tl.max(num_tiles)):
            tile_cache = cache + tile * tl.cast(tile_stride, tl.int64)
            for first_patch in tl.range(split * BLOCK_KEYS, TILE_PATCHES, num_splits * BLOCK_KEYS):
                patches = first_patch + tl.arange(0, BLOCK_KEYS)
                positions, present = picture * PICTURE_TOKENS + patches, patches < TILE_PATCHES
                keys, values = load_keys_and_values(
                    tile_cache, page_ids, positions, present, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
                )
                visible = (tile < num_tiles)[:, None] & present[None, :]
                peak, total, weighted = attend(block, keys, values, visible, scale_log2, None, peak, total, weighted)

    total = tl.where(total > 0, total, 1.0)
    places = heads * num_splits + split
    mask = is_real[:, None] & (channels < HEAD_DIM)
    tl.store(outputs + places[:, None] * HEAD_DIM + channels, weighted / total[:, None], mask)
    if log_totals is not None:
        tl.store(log_totals + places, peak + tl.log2(total), is_real)


class TileAttention:
    """Plans a step once, for all cross-attention layers. The page table of `group` is that of the rows' pictures."""

    def __init__(self, group: GroupBatch, sights: Sights) -> None:
        entries = group.batch.entries
        self._group, self._sights = group, sights
        self._prefills = plan_blocks(group, BLOCK_TOKENS) if entries.max_prefills else None
        rows, starts = entries.rows[: entries.max_decodes], entries.token_starts[: entries.max_decodes + 1]
        self._decodes = torch.stack([rows, starts[:-1], torch.zeros_like(rows), (starts.diff() == 1).int()], dim=1)

    def __call__(self, queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """`queries` is contiguous, [token, head, channel]. `cache` is [tile, page, ...].

        A token that sees no picture gives 0, and one of no entry is undefined.
        """
        outputs, num_decodes = torch.empty_like(queries), len(self._decodes)
        if num_decodes:  # first, as a graph's room for them overlaps its prompts
            num_programs = PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors()
            num_splits = min(triton.cdiv(num_programs, num_decodes * self._group.num_kv_heads), MAX_SPLITS)
            log_totals = queries.new_empty(num_decodes, queries.shape[1], num_splits, dtype=torch.float32)
            partials = log_totals.new_empty(*log_totals.shape, queries.shape[2])
            self._launch(self._decodes, 1, queries, cache, partials, log_totals)
            shares = functional.softmax(log_totals.mul_(math.log(2)), dim=2)
            outputs[:num_decodes] = partials.mul_(shares[..., None]).sum(2)
        if self._prefills is not None:
            self._launch(self._prefills, BLOCK_TOKENS, queries, cache, outputs, None)
        return outputs

    def _launch(
        self,
        blocks: torch.Tensor,
        block_tokens: int,
        queries: torch.Tensor,
        cache: torch.Tensor,
        outputs: torch.Tensor,
        log_totals: torch.Tensor | None,
    ) -> None:
        group, sights = self._group, self._sights
        _, num_heads, head_dim = queries.shape
        heads_per_kv = num_heads // group.num_kv_heads
        _tile_attention[(len(blocks), group.num_kv_heads, 1 if log_totals is None else log_totals.shape[2])](
            queries,
            fp8_argument(cache),
            outputs,
            log_totals,
            blocks,
            group.page_table,
            sights.tile_counts,
            sights.firsts,
            sights.ends,
            sights.min_tiles,
            scoring_arguments(Scoring(), head_dim)[0],
            cache.stride(0),
            blocks.stride(0),
            group.page_table.stride(0),
            sights.tile_counts.stride(0),
            GROUP=heads_per_kv,
            NUM_KV_HEADS=group.num_kv_heads,
            HEAD_DIM=head_dim,
            PAGE_SIZE=group.page_size,
            PICTURE_TOKENS=sights.picture_tokens,
            TILE_PATCHES=sights.tile_patches,
            BLOCK_QUERIES=max(triton.next_power_of_2(block_tokens * heads_per_kv), 16),
            BLOCK_KEYS=fit_tile(BLOCK_KEYS, group.head_bytes),
            BLOCK_DIM=block_dim_of(head_dim),
        )
