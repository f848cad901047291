"""One step on the device, from entries to sampled tokens. With Triton's kernels it never waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from splitserve.layers.context import StepContext
from splitserve.models.decoder import Decoder
from splitserve.runner.adapters import RowAdapters
from splitserve.runner.grids import RowGrids
from splitserve.runner.kv_pool import KvPool
from splitserve.runner.tiles import RowTiles
from splitserve_kernels.operands import Batch, Entries, GroupBatch, Rows
from splitserve_kernels.suite import Kernels


class Embeds(NamedTuple):
    """Takes the place of some tokens' own embeddings."""

    first_token: int
    values: torch.Tensor  # [token, channel]


class Computed(NamedTuple):
    context: StepContext
    hidden: torch.Tensor  # [token, channel] if every token's was asked for, else the same as `last_hidden`
    last_hidden: torch.Tensor  # [entry, channel]
    logits: torch.Tensor  # [entry, token id]


@dataclass(frozen=True)
class Forward:
    model: Decoder
    kernels: Kernels
    rows: Rows
    pool: KvPool
    adapters: RowAdapters | None = None
    grids: RowGrids | None = None
    tiles: RowTiles | None = None

    def __call__(self, entries: Entries, embeds: Sequence[Embeds] = ()) -> torch.Tensor:
        computed = self.compute(entries, embeds)
        return self.draw(computed.context.batch, computed.logits)

    @torch.inference_mode()
    def compute(self, entries: Entries, embeds: Sequence[Embeds] = (), *, every_token: bool = False) -> Computed:
        batch = self.kernels.prepare_batch(entries, self.rows)
        groups = tuple(self._plan_attention(batch, group) for group in range(len(self.pool.groups)))
        adapters = None if self.adapters is None else self.adapters.for_step(batch)
        rotation = None if self.grids is None else self.grids.rotation(batch)
        tiles = None if self.tiles is None else self.tiles.for_step(batch, self.kernels)
        context = StepContext(self.kernels, batch, groups, self.pool.caches, adapters, rotation, tiles)
        hidden = self.model.embed_tokens(batch.token_ids)
        for first_token, values in embeds:
            hidden[first_token : first_token + len(values)] = values
        hidden = self.model(hidden, context, not every_token)
        last_hidden = context.keep_last_tokens(hidden) if every_token else hidden
        return Computed(context, hidden, last_hidden, self.model.logits(last_hidden, context))

    @torch.inference_mode()
    def draw(self, batch: Batch, logits: torch.Tensor) -> torch.Tensor:
        """Ends the step. Returns a token id per entry."""
        sampled = self.kernels.sample(logits, batch, self.rows)
        self.kernels.advance_rows(batch, sampled, self.rows)
        return sampled

    def _plan_attention(self, batch: Batch, group: int) -> object:
        kind = self.pool.groups[group].kind
        head_bytes = kind.head_dim * self.model.embed_tokens.weight.itemsize
        page_table, slots = self.rows.page_tables[group], batch.slots[group]
        sizes = (self.pool.page_size, kind.num_kv_heads, head_bytes)
        is_fp8 = self.pool.dtype.itemsize == 1
        return self.pool.planners[group](
            self.kernels, GroupBatch(batch, page_table, slots, *sizes, is_fp8, kind.window, self.rows.num_prompt_tokens)
        )
