"""The attention of a decoder whose prompt goes to an encoder.

A request's row holds the prompt and then the answer, as for any model. The decoder's first token stands at the prompt's
last position, and what it computes for the earlier ones is never read. The cross-attention group has KV for the
prompt's positions, and the self-attention group for the rest.
"""

import dataclasses

import torch
from torch import Tensor

from splitserve.cache.groups import CrossAttention, FullAttention
from splitserve.layers.attention import CachingLayer
from splitserve.layers.context import StepContext
from splitserve_kernels.fp8_cache_twin import indexable, to_cache
from splitserve_kernels.operands import GroupBatch, Rotary, Spans
from splitserve_kernels.suite import Kernels


class AnswerPlan:
    """Where each token of a step stands."""

    def __init__(self, kernels: Kernels, group: GroupBatch) -> None:
        assert group.prompt_lengths is not None
        entries, positions, page_size = group.batch.entries, group.batch.positions, group.page_size
        owners = entries.of_tokens()
        rows = entries.rows[owners.clamp(max=len(entries) - 1)]
        prompt_lengths, is_real = group.prompt_lengths[rows], owners < len(entries)
        is_read = is_real & (positions + 1 >= prompt_lengths)
        slots = group.page_table[rows, positions // page_size] * page_size + positions % page_size
        self.is_prompt = positions < prompt_lengths
        self.group = dataclasses.replace(group, slots=torch.where(is_read, slots, -1))
        self.answers = Spans(rows, (prompt_lengths - 1).clamp(min=0), (positions + 1) * is_read)
        self.prompts = Spans(rows, torch.zeros_like(rows), prompt_lengths * is_read)


class AnswerAttention(CachingLayer):
    plan = staticmethod(AnswerPlan)

    def __init__(self, num_heads: int, head_dim: int, still_table: Tensor) -> None:
        super().__init__()
        self.cache_kind = FullAttention(num_heads, head_dim)
        self._rotary = Rotary(still_table)

    def plan_in(self, context: StepContext) -> AnswerPlan:
        plan: AnswerPlan = context.groups[context.caches[self].group]
        return plan

    def forward(self, qkv: Tensor, context: StepContext) -> Tensor:
        plan, pages = self.plan_in(context), context.caches[self].pages
        heads = qkv.view(len(qkv), -1, self.cache_kind.head_dim)
        queries = context.kernels.rotate_and_store(heads, self._rotary, pages, plan.group).queries
        attended = context.kernels.attend_to_spans(queries, pages, plan.group, plan.answers, context.distance_bias)
        return attended.flatten(1)


class PromptAttention(CachingLayer):
    plan = staticmethod(AnswerPlan)

    def __init__(self, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.cache_kind = CrossAttention(num_heads, head_dim)

    def store(self, keys_and_values: Tensor, pages: Tensor, slots: Tensor) -> None:
        """Of tokens of prompts, once the encoder has read them."""
        page_size = pages.shape[3]
        pairs = keys_and_values.view(len(slots), 2, -1, self.cache_kind.head_dim)
        indexable(pages)[slots // page_size, :, :, slots % page_size] = indexable(to_cache(pairs, pages.dtype, 1.0))

    def forward(self, queries: Tensor, context: StepContext) -> Tensor:
        group, pages = context.caches[self]
        plan: AnswerPlan = context.groups[group]
        heads = queries.view(len(queries), -1, self.cache_kind.head_dim)
        return context.kernels.attend_to_spans(heads, pages, plan.group, plan.prompts, None).flatten(1)
