"""What a layer needs from the step that it runs in. Models pass it along and never look inside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from splitserve_kernels.operands import AdapterWeights, Batch, GroupBatch, Rotary
from splitserve_kernels.suite import Kernels


class GroupAttention:
    """One step's attention over one cache group: planned once, then run by each of the group's layers.

    `qkv` is [token, head, channel], with the query heads first, then the key heads, then the value heads.
    """

    def __init__(self, kernels: Kernels, group: GroupBatch) -> None:
        entries = group.batch.entries
        self._kernels = kernels
        self._group = group
        plan_prefill = kernels.plan_prefill if group.batch.ancestors is None else kernels.plan_tree
        self._prefill = plan_prefill(group) if entries.max_prefills else None
        self._decode = kernels.plan_decode(group, False) if entries.max_decodes else None
        has_prompts = entries.max_prefills and group.batch.ancestors is None
        self._last_tokens = kernels.plan_decode(group, True) if has_prompts else self._decode

    def for_every_token(self, qkv: Tensor, rotary: Rotary, cache: Tensor) -> Tensor:
        if self._prefill is None:
            outputs = self._empty_outputs(qkv)
        else:
            outputs = self._prefill(self._kernels.rotate_and_store(qkv, rotary, cache, self._group), cache)
        if self._decode is not None:
            self._decode(qkv, rotary, cache, outputs)
        return outputs

    def for_last_tokens(self, qkv: Tensor, rotary: Rotary, cache: Tensor) -> Tensor:
        """Stores every token's KV, but attends only for the last token of each entry."""
        assert self._last_tokens is not None, "every draft token needs its result"
        if self._prefill is not None:
            self._kernels.rotate_and_store(qkv, rotary, cache, self._group)
            qkv = qkv.index_select(0, self._group.batch.last_tokens)
        outputs = self._empty_outputs(qkv)
        self._last_tokens(qkv, rotary, cache, outputs)
        return outputs

    def _empty_outputs(self, qkv: Tensor) -> Tensor:
        num_tokens, num_heads, head_dim = qkv.shape
        return qkv.new_empty(num_tokens, num_heads - 2 * self._group.num_kv_heads, head_dim)


class LayerCache(NamedTuple):
    group: int
    pages: Tensor  # [page, ...], as the layer's `CacheKind` lays a page out


class StepAdapters(NamedTuple):
    weights: Mapping[nn.Module, AdapterWeights]  # by projection
    slots: Tensor  # [token]; -1 for no adapter
    entry_slots: Tensor


class StepTiles(NamedTuple):
    """For cross-attention to pictures."""

    attend: Callable[[Tensor, Tensor], Tensor]  # from queries and a layer's cache
    caches: Tensor  # [cross-attention layer, tile, page, ...]
    is_before_pictures: Tensor  # [token, 1]; also if its request has none


@dataclass(frozen=True)
class StepContext:
    kernels: Kernels
    batch: Batch
    groups: tuple[Any, ...]  # what each group's layers have planned
    caches: Mapping[nn.Module, LayerCache]
    adapters: StepAdapters | None = None
    rotation: tuple[Tensor, Tensor] | None = None  # for `GridAttention`
    tiles: StepTiles | None = None
    taps: Mapping[int, Tensor] = field(default_factory=dict)  # get a copy of what enters those layers
    distance_bias: Tensor | None = None  # for `AnswerAttention`
    pause: Callable[[], object] = lambda: None  # lets the step's other half compute, if it has two

    def after_attention(self, last_tokens_only: bool) -> "StepContext":
        """For the layers that may see one token of each entry."""
        if self.adapters is None or not last_tokens_only:
            return self
        return replace(self, adapters=self.adapters._replace(slots=self.adapters.entry_slots))

    def keep_last_tokens(self, hidden: Tensor) -> Tensor:
        """From [token, channel] to [entry, channel]."""
        return hidden.index_select(0, self.batch.last_tokens) if self.batch.entries.max_prefills else hidden
