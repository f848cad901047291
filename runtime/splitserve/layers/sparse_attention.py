"""Double sparsity, as an addition to a finished attention layer.

Its *labels*, the heavy channels of each key, are a cache group of their own. So whatever shares, stores or sends a
request's pages takes them along, and the pages of keys and values stay as the dense kernels know them.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.cache.groups import KeyLabels
from splitserve.layers.attention import Attention, CachingLayer
from splitserve.layers.context import GroupAttention, StepContext
from splitserve_kernels.operands import GroupBatch, Labels
from splitserve_kernels.suite import Kernels, PlannedDecode


class Budget(NamedTuple):
    num_tokens: int  # that a head attends to
    min_length: int  # a shorter sequence attends densely


class SparseGroupAttention(GroupAttention):
    """Attends densely for all but the sparse entries: those that decode a token of a long enough sequence.

    A prompt's token is never sparse, even alone in its chunk, so that a prompt's KV does not depend on its chunks.
    """

    def __init__(self, budget: Budget, kernels: Kernels, group: GroupBatch) -> None:
        assert group.prompt_lengths is not None
        entries, lengths = group.batch.entries, group.batch.lengths
        is_decode = (entries.token_starts.diff() == 1) & (lengths > group.prompt_lengths[entries.rows])
        is_sparse = is_decode & (lengths >= budget.min_length)
        self.budget = budget
        self.sparse_lengths = lengths * is_sparse
        self.all_tokens = _with_every_slot(group)
        self.sparse_tokens = _with_slots_of(is_sparse, replace(group, slots=torch.full_like(group.slots, -1)))

        def plan_decode(whole: GroupBatch, every_entry: bool) -> PlannedDecode:
            return kernels.plan_dense_remainder(whole, every_entry, self.sparse_lengths)

        super().__init__(replace(kernels, plan_decode=plan_decode), group)


def _with_every_slot(group: GroupBatch) -> GroupBatch:
    return _with_slots_of(group.batch.entries.token_starts.diff() == 1, group)


def _with_slots_of(chosen: Tensor, group: GroupBatch) -> GroupBatch:
    """A batch has no slots for its entries of one token. This adds those of the `chosen` ones."""
    count, size = group.batch.entries.max_decodes, group.page_size
    positions = (group.batch.lengths[:count] - 1).clamp(min=0)
    slots = group.page_table[group.batch.entries.rows[:count], positions // size] * size + positions % size
    return replace(group, slots=torch.cat([slots.where(chosen[:count], group.slots[:count]), group.slots[count:]]))


class LabelCache(CachingLayer):
    def __init__(self, channels: Tensor) -> None:
        super().__init__()
        self.cache_kind = KeyLabels(*channels.shape)
        self.channels = channels

    @staticmethod
    def plan(kernels: Kernels, group: GroupBatch) -> GroupBatch:
        return _with_every_slot(group)

    def finish(self, layer: Attention, arguments: tuple[Tensor, StepContext, bool], outputs: Tensor) -> None:
        """Runs after the dense layer, and fills in the outputs that it has left out."""
        qkv, context, _ = arguments
        (group, pages), (label_group, label_pages) = context.caches[layer], context.caches[self]
        kernels, head_dim = context.kernels, layer.cache_kind.head_dim
        step: SparseGroupAttention = context.groups[group]
        labelled: GroupBatch = context.groups[label_group]
        labels = Labels(label_pages, self.channels, labelled.page_table, labelled.slots)
        if not context.batch.entries.max_decodes:
            kernels.copy_labels(pages, step.all_tokens, labels)
            return
        rotated = kernels.rotate_and_store(qkv.view(len(qkv), -1, head_dim), layer.rotary, pages, step.sparse_tokens)
        kernels.copy_labels(pages, step.all_tokens, labels)
        heads = outputs.view(len(outputs), -1, head_dim)
        kernels.attend_sparsely(
            rotated, pages, step.sparse_tokens, labels, step.sparse_lengths, step.budget.num_tokens, heads
        )


def make_sparse(layer: Attention, channels: Tensor, budget: Budget) -> None:
    """`channels` is [KV head, label channel], numbered as in the model. All layers of a group need one budget."""
    if layer.channel_order is not None:
        channels = layer.channel_order.argsort()[channels]
    held = channels[layer.first_head :][: layer.cache_kind.num_kv_heads]
    layer.labels = labels = LabelCache(held.int().clone())
    labels.undivided_kind, labels.first_head, labels.is_here = (
        KeyLabels(*channels.shape),
        layer.first_head,
        layer.is_here,
    )
    layer.plan = functools.partial(SparseGroupAttention, budget)
    layer.register_forward_hook(labels.finish)
