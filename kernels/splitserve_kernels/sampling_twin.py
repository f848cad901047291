import math
from typing import TypeVar

import torch

from splitserve_kernels.cutoff_twin import find_cutoffs
from splitserve_kernels.operands import Batch, Rows

UINT32 = 0xFFFFFFFF

Bits = TypeVar("Bits", int, torch.Tensor)


def scramble(bits: Bits) -> Bits:
    """A tensor is int64 and stands for uint32, since torch has no arithmetic on that."""
    bits = bits & UINT32
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & UINT32
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & UINT32
    return bits ^ (bits >> 15)


def gumbel_noise(key: torch.Tensor, position: int, vocab_size: int) -> torch.Tensor:
    first_word, second_word = key.tolist()
    inner = scramble(first_word + position)
    outer = scramble(second_word ^ inner)
    bits = scramble(scramble(torch.arange(vocab_size, device=key.device) ^ inner) + outer)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    scores = logits.float().nan_to_num(-math.inf, math.inf, -math.inf)
    cutoffs = find_cutoffs(logits, batch, rows)
    for entry in rows.temperature[batch.entries.rows].nonzero().flatten().tolist():
        row = int(batch.entries.rows[entry])
        noise = gumbel_noise(rows.noise_key[row], int(batch.lengths[entry]), logits.shape[1])
        noisy = scores[entry] / rows.temperature[row] + noise
        scores[entry] = noisy.where(scores[entry] >= cutoffs[entry], -math.inf)
    return scores.argmax(dim=1).int()
