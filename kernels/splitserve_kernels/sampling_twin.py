import math

import torch

from splitserve_kernels.cutoff_twin import find_cutoffs
from splitserve_kernels.operands import Batch, Rows

UINT32 = 0xFFFFFFFF


def scramble(bits: torch.Tensor) -> torch.Tensor:
    """`bits` is int64 and stands for uint32, since torch has no arithmetic on that."""
    bits = bits & UINT32
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & UINT32
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & UINT32
    return bits ^ (bits >> 15)


def gumbel_noise(key: torch.Tensor, position: torch.Tensor, vocab_size: int) -> torch.Tensor:
    inner = scramble(key[0].long() + position)
    outer = scramble(key[1].long() ^ inner)
    bits = scramble(scramble(torch.arange(vocab_size, device=key.device) ^ inner) + outer)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    scores = logits.float().nan_to_num(-math.inf, math.inf, -math.inf)
    cutoffs = find_cutoffs(logits, batch, rows)
    for entry in rows.temperature[batch.entries.rows].nonzero().flatten().tolist():
        row = batch.entries.rows[entry]
        noise = gumbel_noise(rows.noise_key[row], batch.lengths[entry], logits.shape[1])
        noisy = scores[entry] / rows.temperature[row] + noise
        scores[entry] = noisy.where(scores[entry] >= cutoffs[entry], -math.inf)
    return scores.argmax(dim=1).int()
