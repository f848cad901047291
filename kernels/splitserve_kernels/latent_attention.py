"""Attention over paged latents, each of which is the key and the value of all heads at once.

Heads take the place of queries in the products. A decode is cut into splits and a prompt into blocks of tokens, as for
keys and values. A prefix of any length is read a tile at a time, and never expanded.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.decode_attention import SPLIT_FIELDS, DecodeTiles, merge_splits, plan_splits
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import widen
from splitserve_kernels.latent_store import store_latents
from splitserve_kernels.operands import Entries, GroupBatch, LatentRotary
from splitserve_kernels.paged import block_dim_of, is_ancestor
from splitserve_kernels.prefill_attention import BLOCK_FIELDS, plan_blocks

BLOCK_HEADS = tl.constexpr(16)
TILES = DecodeTiles(block_tokens=32, min_split_tokens=64, programs_per_multiprocessor=2, num_warps=4, num_stages=2)
PREFILL_BLOCK_QUERIES = 4
MAX_NARROW_BYTES = 1152  # of a token, for which these tiles fit in shared memory


@triton.jit
def _attend(
    content: tl.tensor,
    positional: tl.tensor,
    cache: tl.tensor,
    page_ids: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    last_positions: tl.tensor,
    ancestors: tl.tensor,
    first_draft: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    num_tokens: tl.tensor,
    scale_log2: tl.tensor,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """For the queries of `tokens` and `heads`, [query, 1]: the result over those positions, and its log2 weight."""
    channels, turning = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROTARY)[None, :]
    in_rank, in_rotary = channels < RANK, turning < ROTARY_DIM
    queries = tl.load(content + (heads * num_tokens + tokens) * RANK + channels, in_rank, other=0.0)
    turned = tl.load(positional + (tokens * NUM_HEADS + heads) * ROTARY_DIM + turning, in_rotary, other=0.0)
    peak = tl.full((heads.shape[0],), -1e30, tl.float32)  # a draft token may see nothing of a split
    total = tl.zeros((heads.shape[0],), tl.float32)
    weighted = tl.zeros((heads.shape[0], BLOCK_RANK), tl.float32)
    for first in tl.range(start, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        present = positions < end
        pages = tl.load(page_ids + positions // PAGE_SIZE, present, other=0).to(tl.int64)
        slots = cache + ((pages * PAGE_SIZE + positions % PAGE_SIZE) * (RANK + ROTARY_DIM))[:, None]
        latents = widen(tl.load(slots + channels, present[:, None] & in_rank, other=0.0), queries.dtype)
        keys = widen(tl.load(slots + RANK + turning, present[:, None] & in_rotary, other=0.0), queries.dtype)
        scores = tl.dot(queries, latents.T, tl.dot(turned, keys.T, input_precision="ieee"), input_precision="ieee")
        visible = positions[None, :] <= last_positions
        if ancestors is not None:
            visible &= is_ancestor(positions[None, :] - first_draft, tl.load(ancestors + tokens))
        scores = tl.where(visible, scores * scale_log2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        weighted = tl.dot(weights.to(latents.dtype), latents, weighted * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)
    return weighted / total[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["num_tokens", "num_draft_slots"])
def _latent_attention(
    content: tl.tensor,
    positional: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    plan: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.tensor,
    ancestors: tl.tensor,
    num_draft_slots: tl.tensor,
    num_tokens: tl.tensor,
    scale_log2: tl.tensor,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With `log_totals`, the plan is of splits and `outputs` is [split, head, channel]."""
    let_next_start(CHAINED)
    piece, lanes = tl.program_id(0), tl.arange(0, BLOCK_QUERIES * BLOCK_HEADS)[:, None]
    if log_totals is None:
        plan += piece * BLOCK_FIELDS
        row, first_token, position, size = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2), tl.load(plan + 3)
        start, end = 0, position + size
    else:
        plan += piece * SPLIT_FIELDS
        first_token, row, position = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2)
        start, end, size = tl.load(plan + 3), tl.load(plan + 4), tl.minimum(tl.load(plan + 6), 1)
        end += (end == position).to(tl.int32)  # the new token is in the cache already
    wait_for_inputs(CHAINED)
    if size == 0:
        return

    # Lanes beyond the last token or head repeat it.
    members = tl.minimum(lanes // BLOCK_HEADS, size - 1)
    heads = tl.minimum(tl.program_id(1) * BLOCK_HEADS + lanes % BLOCK_HEADS, NUM_HEADS - 1).to(tl.int64)
    tokens = (first_token + members).to(tl.int64)
    result, log_total = _attend(
        content, positional, cache, page_table + row.to(tl.int64) * page_table_stride, tokens, heads,
        tl.minimum(position + members, end - 1), ancestors, position + 1 - num_draft_slots, start, end, num_tokens,
        scale_log2, NUM_HEADS, RANK, ROTARY_DIM, PAGE_SIZE, BLOCK_RANK, BLOCK_ROTARY, BLOCK_KEYS,
    )  # fmt: skip
    channels = tl.arange(0, BLOCK_RANK)[None, :]
    if log_totals is None:
        tl.store(outputs + (heads * num_tokens + tokens) * RANK + channels, result, channels < RANK)
    else:
        tl.store(outputs + (piece * NUM_HEADS + heads) * BLOCK_RANK + channels, result)
        tl.store(log_totals + piece * NUM_HEADS + heads, log_total[:, None])


@triton.jit(do_not_specialize=["num_tokens"])
def _merge_latent_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    num_tokens: tl.tensor,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    split, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    splits += split * SPLIT_FIELDS
    entry, first_split, num_splits = tl.load(splits), tl.load(splits + 5), tl.load(splits + 6)
    wait_for_inputs(CHAINED)
    if (split == first_split) & (num_splits > 0):
        first = split * NUM_HEADS + head
        merged = merge_splits(
            partials + first * BLOCK_RANK, log_totals + first, num_splits, NUM_HEADS, 1, 1, BLOCK_RANK
        )
        channels = tl.arange(0, BLOCK_RANK)[None, :]
        tl.store(outputs + (head * num_tokens + entry) * RANK + channels, merged, channels < RANK)


def _as_decodes(group: GroupBatch) -> GroupBatch:
    """For planning: each draft token as an entry of its own, since heads alone fill a product."""
    batch, num_tokens = group.batch, group.batch.entries.num_tokens
    tokens = torch.arange(num_tokens + 1, dtype=torch.int32, device=batch.lengths.device)
    owners = tokens[:-1] // (num_tokens // len(batch.entries))
    starts = tokens.minimum(batch.entries.token_starts[-1])
    entries = Entries(batch.entries.rows.index_select(0, owners), starts, num_tokens, num_tokens, 0)
    return replace(group, batch=replace(batch, entries=entries, lengths=batch.lengths.index_select(0, owners)))


class LatentAttention:
    """Plans a step once, for all layers of a cache group."""

    def __init__(self, group: GroupBatch) -> None:
        self._group = group
        group = group if group.batch.ancestors is None else _as_decodes(group)
        entries = group.batch.entries
        self._is_narrow = group.head_bytes <= MAX_NARROW_BYTES
        self._block_queries = PREFILL_BLOCK_QUERIES if self._is_narrow else 1
        self._splits = plan_splits(group, False, TILES)[0] if entries.max_decodes else None
        self._blocks = plan_blocks(group, self._block_queries) if entries.max_prefills else None

    def __call__(
        self,
        content: torch.Tensor,
        positional: torch.Tensor,
        latents: torch.Tensor,
        rotary: LatentRotary,
        cache: torch.Tensor,
    ) -> torch.Tensor:
        """`content` and the result are contiguous, [head, token, rank]. `cache` is [page, token, channel]."""
        group, (num_heads, num_tokens, rank) = self._group, content.shape
        rotated = store_latents(positional, latents, rotary, cache, group)
        outputs, block_rank = torch.empty_like(content), block_dim_of(rank)

        def attend(plan: torch.Tensor, results: torch.Tensor, log_totals: torch.Tensor | None) -> None:
            block_queries = self._block_queries if log_totals is None else 1
            _latent_attention[(len(plan), triton.cdiv(num_heads, BLOCK_HEADS.value))](
                content,
                rotated,
                fp8_argument(cache),
                results,
                log_totals,
                plan,
                group.page_table,
                group.page_table.stride(0),
                group.batch.ancestors,
                group.batch.num_draft_slots,
                num_tokens,
                rotary.scale * math.log2(math.e),
                NUM_HEADS=num_heads,
                RANK=rank,
                ROTARY_DIM=rotated.shape[2],
                PAGE_SIZE=group.page_size,
                BLOCK_RANK=block_rank,
                BLOCK_ROTARY=block_dim_of(rotated.shape[2]),
                BLOCK_KEYS=TILES.block_tokens if self._is_narrow else 16,
                BLOCK_QUERIES=block_queries,
                num_warps=TILES.num_warps * (2 if block_queries > 1 else 1),
                num_stages=TILES.num_stages,
                **chained(),
            )

        if self._blocks is not None:
            attend(self._blocks, outputs, None)
        if (splits := self._splits) is not None:
            log_totals = content.new_empty(len(splits), num_heads, dtype=torch.float32)
            partials = log_totals.new_empty(len(splits), num_heads, block_rank)
            attend(splits, partials, log_totals)
            _merge_latent_splits[(len(splits), num_heads)](
                partials, log_totals, outputs, splits, num_tokens, num_heads, rank, block_rank, **chained()
            )
        return outputs
