"""What the prefill and decode attention kernels share: finding KV in pages, and the running softmax."""

import math

import triton
import triton.language as tl

from splitserve_kernels.chaining import CACHE_LINE_BYTES, prefetch
from splitserve_kernels.fp8_cache import widen, widen_half
from splitserve_kernels.operands import Scoring


def scoring_arguments(scoring: Scoring, head_dim: int, key_scale: float = 1.0) -> tuple[float, float | None]:
    """A kernel's `scale_log2`, as it exponentiates in base 2, and its `cap` on the product of a query and a key."""
    scale = (scoring.scale or 1 / math.sqrt(head_dim)) * key_scale
    return math.log2(math.e) * scale, None if scoring.cap is None else scoring.cap / scale


@triton.jit
def capped(products: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is not None:
        products = cap * (2 * tl.sigmoid(products * (2 / cap)) - 1)  # a tanh
    return products


@triton.jit
def is_ancestor(draft_slots: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`bits` is from `Batch.ancestors`. Negative slots are the row's past."""
    return (draft_slots < 0) | (((bits >> (draft_slots & 63).to(tl.int64)) & 1) != 0)


def fit_tile(num_tokens: int, head_bytes: int) -> int:
    """Shrink a tile that was sized for 128 channels of 16 bits, so that wider heads need no more shared memory."""
    return int(max(16, num_tokens * 256 // max(triton.next_power_of_2(head_bytes), 256)))


@triton.jit
def key_offsets(
    page_ids: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where the first head's keys of `positions` start in a layer's cache. `page_ids` is a row of the page table."""
    pages = tl.load(page_ids + positions // PAGE_SIZE, present, other=0).to(tl.int64)
    return (pages * 2 * NUM_KV_HEADS * PAGE_SIZE + positions % PAGE_SIZE) * HEAD_DIM


@triton.jit
def prefetch_keys_and_values(
    cache: tl.tensor,
    page_ids: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    LINE: tl.constexpr = min(CACHE_LINE_BYTES * 8 // cache.dtype.element_ty.primitive_bitwidth, BLOCK_DIM)
    keys = key_offsets(page_ids, positions, present, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE)
    lines = cache + keys[:, None] + tl.minimum(tl.arange(0, BLOCK_DIM // LINE) * LINE, HEAD_DIM - 1)[None, :]
    prefetch(lines, CHAINED)
    prefetch(lines + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, CHAINED)


@triton.jit
def load_keys_and_values(
    head_cache: tl.tensor,
    page_ids: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Two [position, channel] tiles. Absent positions read as 0: a page's unused part may hold anything, even NaN."""
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    keys = head_cache + key_offsets(page_ids, positions, present, NUM_KV_HEADS, HEAD_DIM, PAGE_SIZE)[:, None] + channels
    mask = present[:, None] & (channels < HEAD_DIM)
    return tl.load(keys, mask, other=0.0), tl.load(keys + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, mask, other=0.0)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
) -> tl.tensor:
    """Fold one tile into a running softmax: per query its highest score, its sum of weights and its weighted values."""
    weights, decay, peak, total = _weigh(queries, keys, visible, scale_log2, cap, peak, total)
    return peak, total, _add_values(weights, widen(values, queries.dtype), weighted * decay[:, None])


@triton.jit
def attend_to_fp8(
    queries: tl.tensor,
    head_cache: tl.tensor,
    page_ids: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale_log2: tl.tensor,
    key_scale: tl.tensor,
    cap: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tl.tensor:
    """`attend` for all tiles from `start` to `end`.

    Values must be transposed on their way to the tensor cores, which shared memory does only for 16 bits at a time. So
    they are read as pairs of channels, and the even and the odd channels have a product each.
    """
    BLOCK_DIM: tl.constexpr = queries.shape[1]
    CODE: tl.constexpr = head_cache.dtype.element_ty
    channels, pairs = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_DIM // 2)[None, :]
    head_values = (head_cache + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM).to(tl.pointer_type(tl.uint16))
    scale_log2 *= key_scale
    if cap is not None:
        cap /= key_scale
    even, odd = weighted.reshape(weighted.shape[0], BLOCK_DIM // 2, 2).split()
    for first in tl.range(start, end, BLOCK_TOKENS):
        positions = first + tl.arange(0, BLOCK_TOKENS)
        present = positions < end
        offsets = key_offsets(page_ids, positions, present, NUM_KV_HEADS, HEAD_DIM // 2, PAGE_SIZE)[:, None]
        keys = tl.load(head_cache + 2 * offsets + channels, present[:, None] & (channels < HEAD_DIM), other=0.0)
        both = tl.load(head_values + offsets + pairs, present[:, None] & (pairs < HEAD_DIM // 2), other=0)
        weights, decay, peak, total = _weigh(queries, keys, present[None, :], scale_log2, cap, peak, total)
        even = _add_values(weights, widen_half(both, 0, CODE, queries.dtype), even * decay[:, None])
        odd = _add_values(weights, widen_half(both, 1, CODE, queries.dtype), odd * decay[:, None])
    return peak, total, tl.interleave(even, odd)


@triton.jit
def _weigh(
    queries: tl.tensor,
    keys: tl.tensor,
    visible: tl.tensor,
    scale_log2: tl.tensor,
    cap: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """The tile's weights, the factor on all earlier ones, and the new peak and total."""
    scores = capped(tl.dot(queries, widen(keys, queries.dtype).T, input_precision="ieee"), cap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _add_values(weights: tl.tensor, values: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    return tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")


@triton.jit
def locate_piece(piece: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """With each entry cut into `counts` pieces: the entry of `piece`, and that entry's first piece.

    Past the last piece, the entry is `len(counts)`.
    """
    earlier = tl.cumsum(counts, 0) <= piece
    return tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, counts, 0))


def block_dim_of(head_dim: int) -> int:
    """The channels of a tile. No product on the tensor cores sums over fewer than 16."""
    return int(max(triton.next_power_of_2(head_dim), 16))
