"""Top-k, top-p and min-p as one number per entry: the lowest logit that may be sampled.

Nothing is sorted. The cutoff's bits are found two at a time, each pair by one pass over the logits, which sit in L2.
"""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.operands import Batch, Rows

BLOCK = 8192
# The leading bits of a float32 that values of each type can set, rounded up to a pair.
SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


@triton.jit
def load_logits(logits: tl.tensor, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """In float32, with minus infinity for NaN and for ids past the vocabulary."""
    values = tl.load(logits + token_ids, token_ids < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """Maps uint32 to float32 so that order is kept. The lowest and highest ranks give NaN."""
    sign = tl.full((), 1, tl.uint32) << 31
    return tl.where(rank >= sign, rank ^ sign, rank ^ (sign | (sign - 1))).to(tl.float32, bitcast=True)


@triton.jit
def _highest_cutoff(
    logits: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff that keeps the `needed` weight. Tokens weigh their odds, or 1 if `temperature` is None."""
    rank = tl.zeros((), tl.uint32)
    step = tl.full((), 1, tl.uint32) << 30
    for _ in range(NUM_BITS // 2):
        low, middle, high = (
            _float_of_rank(rank + step),
            _float_of_rank(rank + 2 * step),
            _float_of_rank(rank + 3 * step),
        )
        above_low = tl.zeros((BLOCK,), tl.float32)
        above_middle = tl.zeros((BLOCK,), tl.float32)
        above_high = tl.zeros((BLOCK,), tl.float32)
        for first in tl.range(0, VOCAB_SIZE, BLOCK, num_stages=3):
            # NaN, and so also the padding, is above no cutoff.
            token_ids = first + tl.arange(0, BLOCK)
            values = tl.load(logits + token_ids, token_ids < VOCAB_SIZE, other=float("nan")).to(tl.float32)
            weights = 1.0 if temperature is None else tl.exp((values - peak) * (1 / temperature))
            above_low += tl.where(values >= low, weights, 0.0)
            above_middle += tl.where(values >= middle, weights, 0.0)
            above_high += tl.where(values >= high, weights, 0.0)
        rank += step * (tl.sum(above_low) >= needed).to(tl.uint32)
        rank += step * (tl.sum(above_middle) >= needed).to(tl.uint32)
        rank += step * (tl.sum(above_high) >= needed).to(tl.uint32)
        step >>= 2
    cutoff = _float_of_rank(rank)
    return tl.where(cutoff == cutoff, cutoff, float("-inf"))


@triton.jit
def _find_cutoffs(
    logits: tl.tensor,
    cutoffs: tl.tensor,
    entry_rows: tl.tensor,
    lengths: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    entry = tl.program_id(0)
    row = tl.load(entry_rows + entry)
    temperature = tl.load(temperatures + row, tl.load(lengths + entry) > 0, other=0.0)
    top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
    wait_for_inputs(CHAINED)
    cutoff = tl.full((), float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        logits += entry.to(tl.int64) * VOCAB_SIZE
        peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
        for first in tl.range(0, VOCAB_SIZE, BLOCK, num_stages=3):
            peaks = tl.maximum(peaks, load_logits(logits, first + tl.arange(0, BLOCK), VOCAB_SIZE))
        peak = tl.max(peaks)
        if top_k > 0:
            cutoff = _highest_cutoff(logits, top_k, peak, None, VOCAB_SIZE, NUM_BITS, BLOCK)
        if top_p < 1:
            odds = tl.zeros((BLOCK,), tl.float32)
            for first in tl.range(0, VOCAB_SIZE, BLOCK, num_stages=3):
                values = load_logits(logits, first + tl.arange(0, BLOCK), VOCAB_SIZE)
                odds += tl.where(values >= cutoff, tl.exp((values - peak) * (1 / temperature)), 0.0)
            nucleus = _highest_cutoff(logits, top_p * tl.sum(odds), peak, temperature, VOCAB_SIZE, NUM_BITS, BLOCK)
            cutoff = tl.maximum(cutoff, nucleus)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, peak + temperature * tl.log(min_p))
        cutoff = tl.minimum(cutoff, peak)
    tl.store(cutoffs + entry, cutoff)


def find_cutoffs(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    """From contiguous [entry, token id] to [entry] in float32. Top-p applies to what top-k leaves; ties all stay."""
    num_entries, vocab_size = logits.shape
    cutoffs = logits.new_empty(num_entries, dtype=torch.float32)
    _find_cutoffs[(num_entries,)](
        logits,
        cutoffs,
        batch.entries.rows,
        batch.lengths,
        rows.temperature,
        rows.top_k,
        rows.top_p,
        rows.min_p,
        VOCAB_SIZE=vocab_size,
        NUM_BITS=SIGNIFICANT_BITS[logits.dtype],
        BLOCK=min(BLOCK, triton.next_power_of_2(vocab_size)),
        num_warps=16,
        **chained(),
    )
    return cutoffs
