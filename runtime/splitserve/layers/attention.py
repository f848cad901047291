"""Attention, the only layer that touches the cache."""

from torch import Tensor, nn

from splitserve.cache.groups import FullAttention
from splitserve.layers.context import StepContext
from splitserve_kernels.operands import Rotary


class Attention(nn.Module):
    """Causal attention with rotary positions. The runner gives it pages of the kind that it declares."""

    def __init__(self, num_kv_heads: int, head_dim: int, rotary: Rotary) -> None:
        super().__init__()
        self.cache_kind = FullAttention(num_kv_heads, head_dim)
        self.rotary = rotary

    def forward(self, qkv: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """From [token, queries + keys + values] to [token, queries], or to [entry, queries]."""
        group, pages = context.caches[self]
        attention = context.groups[group]
        attend = attention.for_last_tokens if last_tokens_only else attention.for_every_token
        return attend(qkv.view(qkv.shape[0], -1, self.cache_kind.head_dim), self.rotary, pages).flatten(1)
