import math

import torch


def mask_logits(logits: torch.Tensor, entries: torch.Tensor, masks: torch.Tensor) -> None:
    shifts = torch.arange(32, dtype=torch.int32, device=masks.device)
    for entry, words in zip(entries.tolist(), masks, strict=True):
        bits = (words[:, None] >> shifts & 1).flatten()[: logits.shape[1]]
        logits[entry].masked_fill_(bits == 0, -math.inf)
