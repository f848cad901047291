import itertools
from typing import NamedTuple

import torch

from splitserve_kernels.fp8_cache_twin import from_cache, indexable
from splitserve_kernels.operands import GroupBatch, Scoring, Sights
from splitserve_kernels.scoring_twin import attend


class Run(NamedTuple):
    """Neighbouring tokens that see the same patches."""

    tokens: slice
    tiles: torch.Tensor  # [patch], as are the next two
    page_ids: torch.Tensor
    offsets: torch.Tensor


class TileAttention:
    def __init__(self, group: GroupBatch, sights: Sights) -> None:
        entries, device = group.batch.entries, sights.ends.device
        views = list(zip(sights.firsts.tolist(), sights.ends.tolist(), sights.min_tiles.tolist(), strict=True))
        self._runs = []
        for row, bounds in zip(entries.rows.tolist(), itertools.pairwise(entries.token_starts.tolist()), strict=True):
            for (first, end, min_tiles), members in itertools.groupby(range(*bounds), views.__getitem__):
                if first == end:
                    continue
                counts = sights.tile_counts[row, first:end].clamp(min=min_tiles).tolist()
                seen = [(picture, tile) for picture, count in enumerate(counts, first) for tile in range(count)]
                pictures, tiles = torch.tensor(seen, device=device).T[:, :, None]
                positions = pictures * sights.picture_tokens + torch.arange(sights.tile_patches, device=device)
                places = tiles, group.page_table[row, positions // group.page_size], positions % group.page_size
                tokens = list(members)
                flat = (each.expand_as(positions).flatten() for each in places)
                self._runs.append(Run(slice(tokens[0], tokens[-1] + 1), *flat))

    def __call__(self, queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        outputs = torch.zeros_like(queries)
        for tokens, tiles, page_ids, offsets in self._runs:
            pairs = indexable(cache)[tiles, page_ids, :, :, offsets].view(cache.dtype)
            keys, values = from_cache(pairs, queries.dtype, 1.0).permute(1, 2, 0, 3)[:, None]
            attended = attend(queries[tokens].transpose(0, 1)[None], keys, values, None, Scoring())
            outputs[tokens] = attended[0].transpose(0, 1)
        return outputs
