"""Multi-head latent attention, which caches one small vector for each token in place of all keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.cache.groups import Latent
from splitserve.layers.attention import CachingLayer
from splitserve.layers.context import StepContext
from splitserve.layers.cuts import OUTPUTS
from splitserve.layers.division import Division, Heads
from splitserve.layers.weights import uninitialised
from splitserve_kernels.operands import GroupBatch, LatentRotary
from splitserve_kernels.suite import Kernels, PlannedLatent


class LatentSizes(NamedTuple):
    num_heads: int
    rank: int  # of the latent
    key_dim: int  # the channels of a key that come from the latent
    rotary_dim: int  # those that carry its position, which all heads share
    value_dim: int


class LatentAttention(CachingLayer):
    """Its weight would expand a latent into each head's key and value. Instead, the half for keys is applied to the
    queries and the half for values to the results, so that attention reads nothing but latents."""

    def __init__(self, sizes: LatentSizes, rotary: LatentRotary, dtype: torch.dtype) -> None:
        super().__init__()
        self.cache_kind = Latent(sizes.rank + sizes.rotary_dim)
        self.weight = uninitialised(sizes.num_heads * (sizes.key_dim + sizes.value_dim), sizes.rank, dtype=dtype)
        self._sizes = sizes
        self._rotary = rotary

    @staticmethod
    def plan(kernels: Kernels, group: GroupBatch) -> PlannedLatent:
        return kernels.plan_latent(group)

    def keep_heads(self, heads: Heads, division: Division) -> None:
        """Every rank still caches the whole latent."""
        division.cut_weight(self, OUTPUTS, heads.channels(self._sizes.key_dim + self._sizes.value_dim).held)
        self._sizes = self._sizes._replace(num_heads=len(heads.held))

    def leave(self) -> None:
        super().leave()
        del self._rotary

    def forward(self, queries: Tensor, latents: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """From [token, head x (key + rotary channels)] and [token, rank + rotary channels] to [token, values]."""
        sizes, (group, pages) = self._sizes, context.caches[self]
        attend: PlannedLatent = context.groups[group]
        to_keys, to_values = self.weight.view(sizes.num_heads, -1, sizes.rank).tensor_split([sizes.key_dim], dim=1)
        content, positional = queries.unflatten(1, (sizes.num_heads, -1)).tensor_split([sizes.key_dim], dim=2)
        attended = attend(torch.bmm(content.transpose(0, 1), to_keys), positional, latents, self._rotary, pages)
        outputs = torch.bmm(attended, to_values.transpose(1, 2)).transpose(0, 1).flatten(1).contiguous()
        return context.keep_last_tokens(outputs) if last_tokens_only else outputs
