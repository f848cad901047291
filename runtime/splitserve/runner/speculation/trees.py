"""Trees of drafts: choosing their nodes, and laying those out as a step's tokens."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve_kernels.operands import Batch, Entries, Rows, Tree
from splitserve_kernels.suite import Kernels


class Level(NamedTuple):
    """The candidates at one depth. All are [entry, candidate]."""

    token_ids: Tensor
    scores: Tensor  # each below its parent's
    parents: Tensor  # among the root and the candidates of all levels, in that order


def chain_of(token_ids: Tensor) -> Tree:
    num_entries, num_nodes = token_ids.shape
    return Tree(token_ids, *_chain_links(num_entries, num_nodes, token_ids.device), num_nodes - 1)


@functools.cache  # for good, since graphs have their addresses
def _chain_links(num_entries: int, num_nodes: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    depths = torch.arange(num_nodes, dtype=torch.int32, device=device).repeat(num_entries, 1)
    return (depths - 1).clamp_(min=0), depths, own_bits(depths).cumsum(1)


def own_bits(slots: Tensor) -> Tensor:
    return torch.ones_like(slots, dtype=torch.int64) << slots


def best_tree(root_ids: Tensor, levels: list[Level], num_nodes: int) -> Tree:
    """The root and the candidates with the best scores, among which are all their ancestors."""
    first = levels[0]
    root = Level(root_ids[:, None], torch.zeros_like(first.scores[:, :1]), first.parents[:, :1])
    token_ids, scores, parents = (torch.cat(column, dim=1) for column in zip(root, *levels, strict=True))
    chosen = scores.topk(num_nodes).indices.sort().values
    parents = torch.searchsorted(chosen, parents.gather(1, chosen))
    nodes = torch.arange(num_nodes, device=chosen.device).expand_as(chosen)
    ancestors, is_child, depths = own_bits(nodes), nodes > 0, torch.zeros_like(nodes)
    for _ in levels:
        ancestors, depths = ancestors | ancestors.gather(1, parents), depths.gather(1, parents) + is_child
    return Tree(token_ids.gather(1, chosen), parents.int(), depths.int(), ancestors, len(levels))


def draft_batch(
    kernels: Kernels,
    rows: Rows,
    roots: Entries,
    token_ids: Tensor,
    ancestors: Tensor | None = None,
    *,
    first_slot: int = 0,
    num_earlier_slots: int = 0,
    position_shifts: Tensor | None = None,
) -> Batch:
    """Tokens, [entry, token], after `num_earlier_slots` other drafts, which begin `first_slot` past the KV's end.

    Each has the position of its slot, plus its shift.
    """
    (num_entries, width), skipped = token_ids.shape, first_slot + num_earlier_slots
    if width > 1:
        roots = Entries(roots.rows, roots.token_starts * width, num_entries * width, 0, num_entries)
    batch = kernels.prepare_batch(roots, replace(rows, num_computed=rows.num_computed + skipped) if skipped else rows)
    if position_shifts is not None:
        batch = replace(batch, positions=(batch.positions.view(-1, width) + position_shifts).clamp_(min=0).view(-1))
    if ancestors is not None:
        batch = replace(batch, ancestors=ancestors.view(-1), num_draft_slots=num_earlier_slots + width)
    return replace(batch, token_ids=token_ids.view(-1))


def draws_at(batch: Batch, row_indices: Tensor, positions: Tensor) -> Batch:
    """For the sampler: one draw for each of those rows, of the token at that position."""
    return replace(batch, entries=replace(batch.entries, rows=row_indices), lengths=positions)


def repeated(values: Tensor, count: int) -> Tensor:
    """Each along the first axis, and contiguous."""
    return values if count == 1 else values[:, None].expand(-1, count, *values.shape[1:]).flatten(0, 1).contiguous()
