import torch
from torch.nn import functional

from splitserve_kernels.operands import Batch, Rows

MAX_MATCH_TOKENS = 8


def continue_ngrams(batch: Batch, rows: Rows, depth: int) -> torch.Tensor:
    chains = []
    for row, length in zip(batch.entries.rows.tolist(), batch.lengths.clamp(min=1).tolist(), strict=True):
        tokens = rows.tokens[row, :length]
        before = functional.pad(tokens, (MAX_MATCH_TOKENS, 0), value=-1).unfold(0, MAX_MATCH_TOKENS, 1).flip(1)
        num_matching = (before[:-1] == before[-1]).cumprod(1).sum(1)
        period = 1 + num_matching.flip(0).argmax()
        sources = length - period + torch.arange(depth, device=tokens.device) % period
        chains.append(torch.cat([tokens[-1:], tokens[sources]]))
    return torch.stack(chains)
