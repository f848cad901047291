"""One step on the device, from entries to sampled tokens. With Triton's kernels it never waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch

from splitserve.distributed.ranks import Ranks
from splitserve.layers.context import StepContext
from splitserve.models.decoder import Decoder
from splitserve.runner.adapters import RowAdapters
from splitserve.runner.grids import RowGrids
from splitserve.runner.kv_pool import KvPool
from splitserve.runner.layout import padding_entries
from splitserve.runner.tiles import RowTiles
from splitserve.runner.two_batches import TwoBatches
from splitserve_kernels.operands import Batch, Entries, GroupBatch, Rows
from splitserve_kernels.suite import Kernels

NOT_A_NUMBER = -1  # in place of a token that was drawn from logits with NaN

Lend = Callable[[torch.Tensor], torch.Tensor]


class Embeds(NamedTuple):
    """Takes the place of some tokens' own embeddings."""

    first_token: int
    values: torch.Tensor  # [token, channel]


class Computed(NamedTuple):
    context: StepContext
    hidden: torch.Tensor  # [token, channel] if every token's was asked for, else the same as `last_hidden`
    last_hidden: torch.Tensor  # [entry, channel]
    logits: torch.Tensor  # [entry, token id]
    features: torch.Tensor | None = None  # [token, layer x channel], if a follower taps any layers

    def lent(self, lend: Lend) -> "Computed":
        """With what is large replaced."""
        features = None if self.features is None else lend(self.features)
        return self._replace(context=replace(self.context, taps={}), logits=lend(self.logits), features=features)


class Follower(Protocol):
    """Keeps KV of its own beside the model's."""

    tapped_layers: tuple[int, ...]  # whose inputs it needs; one past the last stands for that one's output

    def follow_step(self, computed: Computed, rows: Rows) -> None: ...


@dataclass(frozen=True)
class Forward:
    model: Decoder
    kernels: Kernels
    rows: Rows
    pool: KvPool
    adapters: RowAdapters | None = None
    grids: RowGrids | None = None
    tiles: RowTiles | None = None
    follower: Follower | None = None
    detects_nan: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    two_batches: TwoBatches | None = None

    @property
    def device(self) -> torch.device:
        return self.pool.device

    def __call__(self, entries: Entries, embeds: Sequence[Embeds] = ()) -> torch.Tensor:
        return self.finish(self.compute(entries, embeds))

    @torch.inference_mode()
    def compute(self, entries: Entries, embeds: Sequence[Embeds] = (), *, every_token: bool = False) -> Computed:
        return self.run(self.kernels.prepare_batch(entries, self.rows), embeds, every_token=every_token)

    def run_empty(self) -> None:
        """A pass for the sake of other engines, which need this one's experts."""
        self.compute(padding_entries(self.device))

    def run(self, batch: Batch, embeds: Sequence[Embeds] = (), *, every_token: bool = False) -> Computed:
        """A batch of drafts has logits for every token."""
        features, taps = self._taps(batch.entries.num_tokens)
        context = self._context(batch, taps)
        hidden = self.model.embed_tokens(batch.token_ids)
        for first_token, values in embeds:
            hidden[first_token : first_token + len(values)] = values
        final_tap = taps.get(self.model.shape.num_layers)
        every_token = every_token or final_tap is not None
        if self.two_batches is None:
            hidden = self.model(hidden, context, not every_token)
        else:
            hidden = self.two_batches.run(self.model, hidden, context, not every_token, self.rows, self._context)
        if final_tap is not None:
            final_tap.copy_(hidden)
        last_hidden = context.keep_last_tokens(hidden) if every_token and batch.ancestors is None else hidden
        return Computed(context, hidden, last_hidden, self.model.logits(last_hidden, context), features)

    @torch.inference_mode()
    def finish(self, computed: Computed) -> torch.Tensor:
        """Ends the step. Returns a token id per entry."""
        batch = computed.context.batch
        sampled = self.agreed(self.kernels.sample(computed.logits, batch, self.rows))
        self.kernels.advance_rows(batch, sampled, self.rows)
        if self.follower is not None:
            self.follower.follow_step(computed, self.rows)
        return self.marked(sampled, computed.logits)

    def agreed(self, sampled: torch.Tensor) -> torch.Tensor:
        """The leader's draw counts, since only it knows the grammars and penalties."""
        return self.ranks.parts.broadcast(sampled) if self.ranks.is_last_stage else sampled

    def marked(self, sampled: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return sampled.masked_fill(logits.amax(1).isnan(), NOT_A_NUMBER) if self.detects_nan else sampled

    def encoder_context(self, token_rows: torch.Tensor | None) -> StepContext:
        """For layers that run outside a step, and need only kernels and adapters. With no rows, no token is adapted."""
        batch = self.kernels.prepare_batch(padding_entries(self.device), self.rows)
        adapters = None if self.adapters is None or token_rows is None else self.adapters.for_rows(token_rows)
        return StepContext(self.kernels, batch, (), {}, adapters)

    def plan_attention(self, batch: Batch, group: int) -> object:
        kind = self.pool.groups[group].kind
        head_bytes = kind.head_dim * self.model.embed_tokens.weight.itemsize
        page_table, slots = self.rows.page_tables[group], batch.slots[group]
        sizes = (self.pool.page_size, kind.num_kv_heads, head_bytes)
        is_fp8 = self.pool.dtype.itemsize == 1
        return self.pool.planners[group](
            self.kernels, GroupBatch(batch, page_table, slots, *sizes, is_fp8, kind.window, self.rows.num_prompt_tokens)
        )

    def _context(self, batch: Batch, taps: Mapping[int, torch.Tensor]) -> StepContext:
        groups = tuple(self.plan_attention(batch, group) for group in range(len(self.pool.groups)))
        adapters = None if self.adapters is None else self.adapters.for_step(batch)
        rotation = None if self.grids is None else self.grids.rotation(batch)
        tiles = None if self.tiles is None else self.tiles.for_step(batch, self.kernels)
        return StepContext(self.kernels, batch, groups, self.pool.caches, adapters, rotation, tiles, taps)

    def _taps(self, num_tokens: int) -> tuple[torch.Tensor | None, dict[int, torch.Tensor]]:
        layers = self.follower.tapped_layers if self.follower else ()
        if not layers:
            return None, {}
        features = self.model.embed_tokens.weight.new_empty(num_tokens, len(layers), self.model.shape.width)
        return features.flatten(1), dict(zip(layers, features.unbind(1), strict=True))
