"""One round on the device: propose, verify, commit. With Triton's kernels it never waits for the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.runner.forward import Computed, Forward, Lend
from splitserve.runner.speculation.proposers import Proposer
from splitserve.runner.speculation.trees import draft_batch, draws_at, repeated
from splitserve.scheduler.step import DraftShape
from splitserve_kernels.operands import Entries, Tree, Verdict


class Verified(NamedTuple):
    tree: Tree
    computed: Computed  # with logits for every node
    samples: Tensor  # [entry, node]: what the model draws after each

    def lent(self, lend: Lend) -> "Verified":
        return self._replace(computed=self.computed.lent(lend))


@dataclass(frozen=True)
class Round:
    forward: Forward
    proposer: Proposer
    shape: DraftShape

    @property
    def device(self) -> torch.device:
        return self.forward.pool.device

    @torch.inference_mode()
    def compute(self, entries: Entries) -> Verified:
        """`entries` have one token each."""
        forward, kernels, rows, num_nodes = self.forward, self.forward.kernels, self.forward.rows, self.shape.num_nodes
        tree, shifts = self.proposer.propose(forward, kernels.prepare_batch(entries, rows), self.shape), None
        self._agree_on(tree)
        if self.shape.num_branches > 1:
            shifts = tree.depths - torch.arange(num_nodes, dtype=torch.int32, device=self.device)
        batch = draft_batch(kernels, rows, entries, tree.token_ids, tree.ancestors, position_shifts=shifts)
        draws = draws_at(batch, repeated(entries.rows, num_nodes), batch.positions + 1)
        computed = forward.run(batch, every_token=True)
        samples = forward.marked(kernels.sample(computed.logits, draws, rows), computed.logits)
        return Verified(tree, computed, samples.view(-1, num_nodes))

    @torch.inference_mode()
    def finish(self, verified: Verified) -> Verdict:
        forward, (tree, computed, samples) = self.forward, verified
        batch, samples = computed.context.batch, forward.agreed(samples)
        verdict = forward.kernels.accept_drafts(batch, tree, samples, forward.rows)
        self.proposer.follow_round(computed, samples.view(-1), batch.entries.token_starts[:-1] + verdict.paths[:, -1])
        if self.shape.num_branches > 1:
            for group, slots in enumerate(batch.slots):
                forward.kernels.compact_paths(forward.pool.layers_of(group), slots, verdict.paths)
        return verdict

    def _agree_on(self, tree: Tree) -> None:
        """Every rank verifies the leader's drafts."""
        stages = self.forward.ranks.stages
        for column in tree[:4] if self.shape.num_branches > 1 else tree[:1]:
            stages.broadcast(self.forward.agreed(column), stages.size - 1)
