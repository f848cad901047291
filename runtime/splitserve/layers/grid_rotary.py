"""Rotary positions with three axes, or M-RoPE: a picture's tokens lie on a grid, and text on its diagonal."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext


class GridRotary(nn.Module):
    def __init__(self, cos_sin: Tensor, sections: Sequence[int]) -> None:
        """`sections` counts the frequencies that follow each axis."""
        super().__init__()
        axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
        self._cos_sin = cos_sin
        self._axes = torch.tensor(2 * axes, device=cos_sin.device)

    def rotation(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """From [token, axis] to the factors, [token, 1, channel] each, of a channel and of its partner."""
        cos, sin = self._cos_sin.gather(0, places.index_select(1, self._axes))[:, None].chunk(2, dim=2)
        return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)


class GridAttention(Attention):
    """The kernels know a token only by its index. So this rotates first, and gives them a table that does nothing."""

    def forward(self, qkv: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        assert context.rotation is not None
        own, partner = context.rotation
        head_dim = self.cache_kind.head_dim
        heads = qkv.view(len(qkv), -1, head_dim)[:, : -self.cache_kind.num_kv_heads]
        torch.addcmul(heads * own, heads.roll(head_dim // 2, dims=2), partner, out=heads)
        return super().forward(qkv, context, last_tokens_only)
