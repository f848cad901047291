"""Guesses a row's next tokens from what followed its last ones before."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.ngrams_twin import MAX_MATCH_TOKENS
from splitserve_kernels.operands import Batch, Rows

BLOCK = 2048


@triton.jit
def _continue_ngrams(
    entry_rows: tl.tensor,
    lengths: tl.tensor,
    row_tokens: tl.tensor,
    chains: tl.tensor,
    row_tokens_stride: tl.tensor,
    DEPTH: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    length = tl.maximum(tl.load(lengths + entry), 1)
    row_tokens += tl.load(entry_rows + entry).to(tl.int64) * row_tokens_stride
    best = tl.zeros((BLOCK,), tl.int64)  # the tokens that match in the high word, and where they end in the low one
    for first in range(0, length, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matches, num_matching = ends < length, tl.zeros((BLOCK,), tl.int64)
        for back in tl.static_range(1, MAX_MATCH + 1):
            matches &= ends >= back
            wanted = tl.load(row_tokens + length - back, length >= back, other=0)
            matches &= tl.load(row_tokens + ends - back, matches, other=0) == wanted
            num_matching += matches.to(tl.int64)
        best = tl.maximum(best, tl.where(ends < length, (num_matching << 32) + ends, 0))
    end, nodes = tl.max(best).to(tl.int32), tl.arange(0, BLOCK_NODES)
    sources = tl.where(nodes == 0, length - 1, end + tl.maximum(nodes - 1, 0) % (length - end))
    tl.store(chains + entry * (DEPTH + 1) + nodes, tl.load(row_tokens + sources), nodes <= DEPTH)


def continue_ngrams(batch: Batch, rows: Rows, depth: int) -> torch.Tensor:
    """[entry, 1 + depth]: each row's last token, then what followed the latest longest match of its last ones.

    Where that runs into the row's end, it goes round again.
    """
    chains = batch.lengths.new_empty(len(batch.entries), depth + 1)
    _continue_ngrams[(len(chains),)](
        batch.entries.rows,
        batch.lengths,
        rows.tokens,
        chains,
        rows.tokens.stride(0),
        DEPTH=depth,
        MAX_MATCH=MAX_MATCH_TOKENS,
        BLOCK=BLOCK,
        BLOCK_NODES=triton.next_power_of_2(depth + 1),
        num_warps=8,
    )
    return chains
