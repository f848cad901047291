import math

import torch

from splitserve_kernels.operands import Batch, Rows


def find_cutoffs(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    settings = (
        column[batch.entries.rows].tolist() for column in (rows.temperature, rows.top_k, rows.top_p, rows.min_p)
    )
    cutoffs = [_cutoff(*arguments) for arguments in zip(logits, *settings, strict=True)]
    return torch.tensor(cutoffs, dtype=torch.float32, device=logits.device)


def _cutoff(logits: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    cutoff = -math.inf
    if temperature == 0:
        return cutoff
    logits = logits.float().nan_to_num(-math.inf, math.inf, -math.inf)
    if 0 < top_k < len(logits):
        cutoff = float(logits.topk(top_k).values[-1])
    if top_p < 1:
        kept = logits[logits >= cutoff].sort(descending=True).values
        reached = ((kept - kept[0]) / temperature).softmax(0).cumsum(0)
        cutoff = float(kept[min(int((reached < top_p).sum()), len(kept) - 1)])
    if min_p > 0:
        cutoff = max(cutoff, float(logits.max()) + temperature * math.log(min_p))
    return cutoff
