"""Attention, the only layer that touches the cache."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.cache.groups import CacheKind, FullAttention, SlidingWindow
from splitserve.layers.context import GroupAttention, StepContext
from splitserve_kernels.operands import GroupBatch, Rotary, Scoring
from splitserve_kernels.suite import Kernels


class CachingLayer(nn.Module):
    """The runner gives it pages of the kind that it declares."""

    cache_kind: CacheKind
    undivided_kind: CacheKind | None = None  # if this rank has only some of its heads, from `first_head` on
    first_head = 0
    is_here = True  # and not in another stage

    @property
    def whole_kind(self) -> CacheKind:
        return self.undivided_kind or self.cache_kind

    def leave(self) -> None:
        """Stay only as word of a layer in another stage."""
        self.is_here = False
        for name, _ in list(self.named_parameters()):
            delattr(self, name)

    @staticmethod
    def plan(kernels: Kernels, group: GroupBatch) -> object:
        """Once a step, for all layers of the group. They find the result in `StepContext.groups`."""
        raise NotImplementedError


class Attention(CachingLayer):
    """Causal attention with rotary positions, over all tokens or the last `window` of them."""

    plan = staticmethod(GroupAttention)

    def __init__(self, num_kv_heads: int, head_dim: int, rotary: Rotary, window: int = 0) -> None:
        super().__init__()
        sizes = num_kv_heads, head_dim
        self.cache_kind = SlidingWindow(*sizes, window) if window else FullAttention(*sizes)
        self.rotary = rotary
        self.channel_order: Tensor | None = None  # of queries and keys, if it is not the model's
        if rotary.cos_sin.shape[1] < head_dim:
            cos_sin, self.channel_order = _widened(rotary.cos_sin, head_dim)
            self.rotary = rotary._replace(cos_sin=cos_sin)

    def leave(self) -> None:
        super().leave()
        self.rotary = self.rotary._replace(query_norm=None, key_norm=None)

    def forward(self, qkv: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """From [token, queries + keys + values] to [token, queries], or to [entry, queries]."""
        group, pages = context.caches[self]
        attention: GroupAttention = context.groups[group]
        heads = qkv.view(qkv.shape[0], -1, self.cache_kind.head_dim)
        if self.channel_order is not None:
            rotating = heads[:, : -self.cache_kind.num_kv_heads]
            rotating.copy_(rotating.index_select(2, self.channel_order))
        attend = attention.for_last_tokens if last_tokens_only else attention.for_every_token
        return attend(heads, self.rotary, pages).flatten(1)


def caching_layers(model: nn.Module) -> list[CachingLayer]:
    return [layer for layer in model.modules() if isinstance(layer, CachingLayer)]


def has_plain_attention(model: nn.Module) -> bool:
    """Whether every attention backend can serve it."""
    return all(
        isinstance(layer, Attention) and not layer.cache_kind.window and layer.rotary.scoring == Scoring()
        for layer in caching_layers(model)
    )


@functools.lru_cache(maxsize=1)  # layers ask one after the other, and share the result
def _widened(cos_sin: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """The kernels pair each channel with the one half a head away. So the channels of queries and keys are reordered,
    which leaves their products as they are, and those that do not rotate get an angle of 0."""
    width = cos_sin.shape[1]
    cos, sin = cos_sin.chunk(2, dim=1)
    still = (0, (head_dim - width) // 2)
    channels = torch.arange(head_dim, device=cos_sin.device)
    order = torch.cat([channels[:width].view(2, -1), channels[width:].view(2, -1)], dim=1).flatten()
    return torch.cat([functional.pad(cos, still, value=1.0), functional.pad(sin, still)], dim=1), order
