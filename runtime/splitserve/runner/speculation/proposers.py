"""What makes drafts. They decide how fast an answer comes, and never what it says."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splitserve.layers.attention import caching_layers
from splitserve.layers.context import StepContext
from splitserve.models.decoder import Decoder
from splitserve.models.draft_heads import DraftHead
from splitserve.runner.forward import Computed, Forward
from splitserve.runner.speculation.trees import (
    Level,
    best_tree,
    chain_of,
    draft_batch,
    draws_at,
    own_bits,
    repeated,
)
from splitserve.scheduler.step import DraftShape
from splitserve_kernels.operands import Batch, Rows, Tree

MIN_LOGPROB = -30.0
MAX_LOGPROB = -1e-3  # so that a child always ranks below its parent


class Proposer:
    """Nothing that it does waits for the device."""

    model: Decoder | None = None
    tapped_layers: tuple[int, ...] = ()

    def propose(self, forward: Forward, roots: Batch, shape: DraftShape) -> Tree:
        """`roots` is the plain step that the rows would take."""
        raise NotImplementedError

    def follow_step(self, computed: Computed, rows: Rows) -> None:
        """Take in a plain step, once its samples are in the rows."""

    def follow_round(self, computed: Computed, samples: Tensor, last_tokens: Tensor) -> None:
        """Take in a round, given each token's sample, and where each entry's accepted path ends."""


class NgramProposer(Proposer):
    def propose(self, forward: Forward, roots: Batch, shape: DraftShape) -> Tree:
        return chain_of(forward.kernels.continue_ngrams(roots, forward.rows, shape.depth))


class DistantProposer(Proposer):
    """Stands in an earlier stage for the proposer of the last, which then fills its drafts in."""

    def __init__(self, model: Decoder | None, tapped_layers: Sequence[int]) -> None:
        self.model, self.tapped_layers = model, tuple(tapped_layers)

    def propose(self, forward: Forward, roots: Batch, shape: DraftShape) -> Tree:
        return chain_of(roots.token_ids.new_zeros(len(roots.entries), shape.num_nodes))


class ModelProposer(Proposer):
    """Its KV lies at the same positions as the target's, so caches, tiers and handoffs carry it along."""

    model: Decoder
    token_map: Tensor | None = None
    first_slot = 0  # of the first draft's KV, from the end of the row's

    def propose(self, forward: Forward, roots: Batch, shape: DraftShape) -> Tree:
        grow = self._grow_chain if shape.num_branches == 1 else self._grow_tree
        return grow(forward, roots, shape, self._root_states(forward, roots))

    def _root_states(self, forward: Forward, roots: Batch) -> Tensor:
        """[entry, channel], from which the first drafts' logits come."""
        raise NotImplementedError

    def _next_states(self, states: Tensor, context: StepContext) -> Tensor:
        """From those of the parents of the context's tokens to their own."""
        raise NotImplementedError

    def _grow_chain(self, forward: Forward, roots: Batch, shape: DraftShape, states: Tensor) -> Tree:
        kernels, rows, token_ids = forward.kernels, forward.rows, [roots.token_ids]
        for level in range(shape.depth):
            draws = draws_at(roots, roots.entries.rows, roots.lengths + level) if level else roots
            if level:
                last = token_ids[-1][:, None]
                batch = draft_batch(kernels, rows, roots.entries, last, first_slot=self.first_slot + level - 1)
                states = self._next_states(states, self._context(forward, batch))
            token_ids.append(kernels.sample(self._logits(forward, roots, states), draws, rows))
        return chain_of(torch.stack(token_ids, dim=1))

    def _grow_tree(self, forward: Forward, roots: Batch, shape: DraftShape, states: Tensor) -> Tree:
        """At each level, the likeliest few nodes get as many children each."""
        num_entries, width = len(states), shape.num_branches
        branches = torch.arange(width, dtype=torch.int32, device=states.device)
        token_ids, scores = self._children(forward, roots, states, 0, width)
        levels, num_earlier = [Level(token_ids, scores, torch.zeros_like(token_ids, dtype=torch.int64))], 1
        ancestors = torch.zeros_like(levels[0].parents[:, :1])  # of the last level's parents, as are `states`
        for level in range(1, shape.depth):
            best_scores, best = scores.topk(width)
            parents, slots = best // width, branches + (level - 1) * width
            ancestors = ancestors.gather(1, parents) | own_bits(slots)
            batch = draft_batch(
                forward.kernels,
                forward.rows,
                roots.entries,
                token_ids.gather(1, best),
                ancestors,
                first_slot=self.first_slot,
                num_earlier_slots=(level - 1) * width,
                position_shifts=level - 1 - slots,
            )
            states = states.view(num_entries, -1, states.shape[1]).take_along_dim(parents[:, :, None], 1)
            states = self._next_states(states.flatten(0, 1), self._context(forward, batch))
            token_ids, logprobs = self._children(forward, roots, states, level, width)
            scores = logprobs + repeated(best_scores.view(-1), width).view(num_entries, -1)
            levels.append(Level(token_ids, scores, repeated((best + num_earlier).view(-1), width).view_as(scores)))
            num_earlier += levels[-2].scores.shape[1]
        return best_tree(roots.token_ids, levels, shape.num_nodes)

    def _children(
        self, forward: Forward, roots: Batch, states: Tensor, level: int, count: int
    ) -> tuple[Tensor, Tensor]:
        """The ids and logprobs of each state's children, [entry, parent x child].

        They are drawn with the noise that the target will draw with, and the nth of them counts as the nth likeliest.
        """
        num_parents = len(states) // len(roots.entries)
        draws = draws_at(roots, repeated(roots.entries.rows, num_parents), repeated(roots.lengths + level, num_parents))
        logits = self._logits(forward, roots, states)
        logprobs = logits.log_softmax(1, dtype=torch.float32).topk(count).values
        token_ids: list[Tensor] = []
        for _ in range(count):
            if token_ids:
                logits.scatter_(1, token_ids[-1][:, None].long(), -math.inf)
            token_ids.append(forward.kernels.sample(logits, draws, forward.rows))
        logprobs = logprobs.nan_to_num_(MIN_LOGPROB).clamp_(MIN_LOGPROB, MAX_LOGPROB)
        return torch.stack(token_ids, dim=1).view(len(roots.entries), -1), logprobs.view(len(roots.entries), -1)

    def _logits(self, forward: Forward, roots: Batch, states: Tensor) -> Tensor:
        """By the target's ids."""
        logits = self.model.logits(states, StepContext(forward.kernels, roots, (), {}))
        if self.token_map is None:
            return logits
        whole = logits.new_full((len(logits), self.model.shape.vocab_size), -math.inf)
        return whole.index_copy_(1, self.token_map, logits)

    def _context(self, forward: Forward, batch: Batch) -> StepContext:
        caches = forward.pool.caches
        own = {caches[layer].group for layer in caching_layers(self.model)}
        groups = tuple(forward.plan_attention(batch, each) if each in own else None for each in range(max(own) + 1))
        return StepContext(forward.kernels, batch, groups, caches)


class StandaloneProposer(ModelProposer):
    """A small model of its own."""

    first_slot = 1

    def __init__(self, model: Decoder) -> None:
        self.model = model

    def follow_step(self, computed: Computed, rows: Rows) -> None:
        self._run(_bare(computed.context), last_tokens_only=True)

    def follow_round(self, computed: Computed, samples: Tensor, last_tokens: Tensor) -> None:
        self._run(_bare(computed.context))

    def _root_states(self, forward: Forward, roots: Batch) -> Tensor:
        return self._run(self._context(forward, roots))

    def _next_states(self, states: Tensor, context: StepContext) -> Tensor:
        return self._run(context)

    def _run(self, context: StepContext, last_tokens_only: bool = False) -> Tensor:
        return self.model.forward(self.model.embed_tokens(context.batch.token_ids), context, last_tokens_only)


class HeadProposer(ModelProposer):
    """A head's KV at a position is of the target's features there and the next token, so a step gives it all it needs.

    The last position of a cached prefix may have been followed by another token. That can only cost acceptance.
    """

    model: DraftHead

    def __init__(self, head: DraftHead, num_rows: int) -> None:
        self.model, self.tapped_layers, self.token_map = head, tuple(head.tapped_layers), head.token_map
        self._states = head.embed_tokens.weight.new_zeros(num_rows + 1, head.shape.width)  # the last is for padding

    def follow_step(self, computed: Computed, rows: Rows) -> None:
        batch = computed.context.batch
        owners = batch.entries.rows_of_tokens() if batch.entries.max_prefills else batch.entries.rows
        self._keep(batch, self._follow(computed, rows.tokens[owners, batch.positions + 1], last_tokens_only=True))

    def follow_round(self, computed: Computed, samples: Tensor, last_tokens: Tensor) -> None:
        self._keep(computed.context.batch, self._follow(computed, samples.clamp(min=0)).index_select(0, last_tokens))

    def _root_states(self, forward: Forward, roots: Batch) -> Tensor:
        return self._states.index_select(0, roots.entries.rows)

    def _next_states(self, states: Tensor, context: StepContext) -> Tensor:
        return self.model.next_states(context.batch.token_ids, states, context, False)

    def _follow(self, computed: Computed, next_ids: Tensor, last_tokens_only: bool = False) -> Tensor:
        assert computed.features is not None
        context = _bare(computed.context)
        return self.model.next_states(
            next_ids, self.model.first_states(computed.features, context), context, last_tokens_only
        )

    def _keep(self, batch: Batch, states: Tensor) -> None:
        self._states[batch.entries.rows.where(batch.lengths > 0, len(self._states) - 1)] = states


def _bare(context: StepContext) -> StepContext:
    """The target's, less what only the target may use."""
    return replace(context, adapters=None, taps={})
