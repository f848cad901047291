"""Gumbel-max sampling: the token with the highest logit / temperature + noise.

The noise is a hash of (the row's key, position, token id). So a seeded answer depends on neither the batch, the device
nor the engine, and can resume anywhere. Changing the hash would change every seeded answer.
"""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.cutoff import find_cutoffs, load_logits
from splitserve_kernels.operands import Batch, Rows

BLOCK = 4096


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """A bijection of uint32 in which each input bit reaches every output bit."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _gumbel_noise(key: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    inner = _scramble(tl.load(key).to(tl.uint32) + position.to(tl.uint32))
    outer = _scramble(tl.load(key + 1).to(tl.uint32) ^ inner)
    bits = _scramble(_scramble(token_ids.to(tl.uint32) ^ inner) + outer)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners are where `uniform` is tiny, and there 1 - uniform would round its digits away.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform)))


@triton.jit
def _best_in_blocks(
    logits: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    entry_rows: tl.tensor,
    lengths: tl.tensor,
    temperatures: tl.tensor,
    noise_keys: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    entry, first_id = tl.program_id(0) // NUM_BLOCKS, tl.program_id(0) % NUM_BLOCKS * BLOCK
    row, position = tl.load(entry_rows + entry), tl.load(lengths + entry)
    temperature = tl.load(temperatures + row)
    wait_for_inputs(CHAINED)
    token_ids = first_id + tl.arange(0, BLOCK)
    scores = load_logits(logits + entry.to(tl.int64) * VOCAB_SIZE, token_ids, VOCAB_SIZE)
    if temperature > 0:
        noisy = scores / temperature + _gumbel_noise(noise_keys + 2 * row, position, token_ids)
        scores = tl.where(scores >= tl.load(cutoffs + entry), noisy, float("-inf"))
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + tl.program_id(0), score)
    tl.store(best_ids + tl.program_id(0), first_id + index)


@triton.jit
def _best_of_blocks(
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    sampled: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    first, blocks = tl.program_id(0) * NUM_BLOCKS, tl.arange(0, BLOCK)
    wait_for_inputs(CHAINED)
    scores = tl.load(best_scores + first + blocks, blocks < NUM_BLOCKS, other=float("-inf"))
    tl.store(sampled + tl.program_id(0), tl.load(best_ids + first + tl.argmax(scores, 0)))


def sample(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    """From contiguous [entry, token id] to [entry]. The lowest id wins a tie, and the id is valid even after NaN."""
    num_entries, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, BLOCK)
    cutoffs = find_cutoffs(logits, batch, rows)
    best_scores = cutoffs.new_empty(num_entries, num_blocks)
    best_ids = batch.lengths.new_empty(num_entries, num_blocks)
    sampled = torch.empty_like(batch.lengths)
    _best_in_blocks[(num_entries * num_blocks,)](
        logits,
        cutoffs,
        best_scores,
        best_ids,
        batch.entries.rows,
        batch.lengths,
        rows.temperature,
        rows.noise_key,
        VOCAB_SIZE=vocab_size,
        NUM_BLOCKS=num_blocks,
        BLOCK=BLOCK,
        **chained(),
    )
    _best_of_blocks[(num_entries,)](
        best_scores, best_ids, sampled, num_blocks, triton.next_power_of_2(num_blocks), num_warps=1, **chained()
    )
    return sampled
