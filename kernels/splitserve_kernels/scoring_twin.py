import torch
from torch.nn import functional

from splitserve_kernels.operands import Scoring


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor | None, scoring: Scoring
) -> torch.Tensor:
    """All are [entry, head, token, channel], and `visible` broadcasts to [entry, head, query, key]."""
    group = queries.shape[1] // keys.shape[1]
    if scoring.cap is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scoring.scale, enable_gqa=group > 1
        )
    keys, values = keys.float().repeat_interleave(group, 1), values.float().repeat_interleave(group, 1)
    scale = scoring.scale or queries.shape[3] ** -0.5
    scores = (queries.float() @ keys.mT).mul_(scale / scoring.cap).tanh_().mul_(scoring.cap)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    return (scores.softmax(3) @ values).to(queries.dtype)
