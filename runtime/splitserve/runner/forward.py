"""One step on the device, from entries to sampled tokens. With Triton's kernels it never waits for the device."""

from dataclasses import dataclass

import torch

from splitserve.layers.context import GroupAttention, StepContext
from splitserve.models.decoder import Decoder
from splitserve.runner.kv_pool import KvPool
from splitserve_kernels.operands import Batch, Entries, GroupBatch, Rows
from splitserve_kernels.suite import Kernels


@dataclass(frozen=True)
class Forward:
    model: Decoder
    kernels: Kernels
    rows: Rows
    pool: KvPool

    @torch.inference_mode()
    def __call__(self, entries: Entries) -> torch.Tensor:
        """Returns a token id per entry."""
        batch = self.kernels.prepare_batch(entries, self.rows)
        groups = tuple(self._plan_attention(batch, group) for group in range(len(self.pool.groups)))
        context = StepContext(self.kernels, batch, groups, self.pool.caches)
        logits = self.model.logits(self.model(batch.token_ids, context), context)
        sampled = self.kernels.sample(logits, batch, self.rows)
        self.kernels.advance_rows(batch, sampled, self.rows)
        return sampled

    def _plan_attention(self, batch: Batch, group: int) -> GroupAttention:
        kind = self.pool.groups[group].kind
        head_bytes = kind.head_dim * self.pool.dtype.itemsize
        page_table, slots = self.rows.page_tables[group], batch.slots[group]
        return GroupAttention(
            self.kernels, GroupBatch(batch, page_table, slots, self.pool.page_size, kind.num_kv_heads, head_bytes)
        )
