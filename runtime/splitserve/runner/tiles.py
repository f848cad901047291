"""The cross-attention KV of pictures: where it lies in the pool, and which of it each token of a step sees.

A picture has positions of its own at the start of its request, and so it has pages. Self-attention never sees those.
Each cross-attention layer takes the room of as many self-attention layers in them as a picture may have tiles.
"""

from collections.abc import Sequence

import numpy as np
import torch

from splitserve.layers.context import StepContext, StepTiles
from splitserve.models.vision import TileDecoder
from splitserve.runner.kv_pool import KvPool
from splitserve.runner.staging import upload
from splitserve.scheduler.pictures import MAX_PICTURES
from splitserve.scheduler.step import Capacity, RowSetup
from splitserve_kernels.fp8_cache_twin import indexable, to_cache
from splitserve_kernels.operands import Batch, GroupBatch, Sights
from splitserve_kernels.suite import Kernels

NEVER = 2**31 - 1


class RowTiles:
    def __init__(self, model: TileDecoder, pool: KvPool, capacity: Capacity) -> None:
        self._model, self._pool, self._info = model, pool, model.vision
        layout = len(model.patch_projections), self._info.max_tiles
        self._caches = pool.layers_of(0)[: layout[0] * layout[1]].unflatten(0, layout)
        num_pages = -(-capacity.context_length // pool.page_size)
        self._page_table = torch.zeros(capacity.num_rows, num_pages, dtype=torch.int32, device=pool.device)
        self._table = self._page_table.new_zeros(3, capacity.num_rows, MAX_PICTURES)
        self._table[0] = NEVER

    def update(self, setups: Sequence[RowSetup], page_ids: Sequence[Sequence[int]]) -> None:
        """The setups have the text alone. `page_ids` has those of each one's pictures."""
        if not setups:
            return
        table, device = np.zeros((3, len(setups), MAX_PICTURES), np.int32), self._pool.device
        table[0] = NEVER
        for index, (setup, own_page_ids) in enumerate(zip(setups, page_ids, strict=True)):
            if not setup.pictures:
                continue
            marks, run_starts, tile_counts = table[:, index]
            prompt = np.asarray(setup.token_ids[: setup.num_prompt_tokens])
            found = np.flatnonzero(prompt == self._info.image_token_id)[: len(setup.pictures)]
            marks[: len(found)] = found
            begins_run = np.diff(found, prepend=-2) > 1
            run_starts[: len(found)] = np.maximum.accumulate(np.arange(len(found)) * begins_run)
            tile_counts[: len(setup.pictures)] = [picture.rows * picture.columns for picture in setup.pictures]
            self._page_table[setup.row, : len(own_page_ids)] = upload(np.array(own_page_ids, np.int32), device)
        self._table.index_copy_(1, upload(np.array([setup.row for setup in setups]), device), upload(table, device))

    def store(self, embeddings: torch.Tensor, page_ids: Sequence[int], first: int, context: StepContext) -> None:
        """`embeddings` is [position, tile, channel], from the position `first` of a request with those pages."""
        pages, offsets = np.divmod(np.arange(first, first + len(embeddings)), self._pool.page_size)
        places = upload(np.stack([np.asarray(page_ids)[pages], offsets]), self._pool.device)
        patches = embeddings.flatten(0, 1).contiguous()
        for cache, project in zip(self._caches, self._model.patch_projections.values(), strict=True):
            pairs = project(patches, context).unflatten(0, embeddings.shape[:2])
            indexable(cache)[:, places[0], :, :, places[1]] = indexable(to_cache(pairs, cache.dtype, 1.0))

    def for_step(self, batch: Batch, kernels: Kernels) -> StepTiles:
        """A token sees the picture of the last image token up to it, and those of the image tokens right before that.

        Tokens before the first see every picture, blank tiles included, as they do in transformers.
        """
        entries, (marks, run_starts, tile_counts) = batch.entries, self._table
        rows = entries.rows_of_tokens().long()
        num_passed = (marks.index_select(0, rows) <= batch.positions[:, None]).sum(1)
        is_before = num_passed == 0
        sights = Sights(
            firsts=run_starts[rows, (num_passed - 1).clamp_(min=0)],
            ends=torch.where(is_before, (tile_counts > 0).sum(1).index_select(0, rows), num_passed).int(),
            min_tiles=is_before.int() * self._info.max_tiles,
            tile_counts=tile_counts,
            picture_tokens=self._info.max_picture_tokens,
            tile_patches=self._model.tile_patches,
        )
        shape = self._pool.groups[0].kind
        sizes = self._pool.page_size, shape.num_kv_heads, shape.head_dim * self._model.embed_tokens.weight.itemsize
        attend = kernels.plan_tiles(GroupBatch(batch, self._page_table, batch.slots[0], *sizes), sights)
        return StepTiles(attend, self._caches, is_before[:, None])
