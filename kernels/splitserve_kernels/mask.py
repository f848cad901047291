"""Applies grammars' masks, which are packed one bit to a token."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def _mask_logits(
    logits: tl.tensor, entries: tl.tensor, masks: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    NUM_WORDS: tl.constexpr = (VOCAB_SIZE + 31) // 32
    index, token_ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + index * NUM_WORDS + token_ids // 32, token_ids < VOCAB_SIZE, other=-1)
    logits += tl.load(entries + index).to(tl.int64) * VOCAB_SIZE
    tl.store(logits + token_ids, float("-inf"), (words >> (token_ids % 32)) & 1 == 0)


def mask_logits(logits: torch.Tensor, entries: torch.Tensor, masks: torch.Tensor) -> None:
    """`logits` is contiguous, [entry, token id]. `masks` has a row for each of `entries`, with a clear bit for each id
    that is ruled out: bit `id % 32` of word `id // 32`."""
    vocab_size = logits.shape[1]
    _mask_logits[(len(entries), triton.cdiv(vocab_size, BLOCK))](logits, entries, masks, vocab_size, BLOCK)
