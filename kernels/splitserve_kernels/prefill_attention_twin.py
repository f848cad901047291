import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

from splitserve_kernels.fp8_cache_twin import from_cache
from splitserve_kernels.operands import GroupBatch, Rotated, Scoring
from splitserve_kernels.scoring_twin import attend

# Queries that need an explicit mask of queries x keys attend this many at a time.
MASKED_QUERIES = 1024


class Span(NamedTuple):
    tokens: slice
    page_ids: torch.Tensor  # from the first that any of its tokens sees
    start: int  # of its first token, within those pages


class PrefillAttention:
    def __init__(self, group: GroupBatch) -> None:
        entries, page_size = group.batch.entries, group.page_size
        bounds, lengths = itertools.pairwise(entries.token_starts.tolist()), group.batch.lengths.tolist()
        self._window = group.window
        self._spans = []
        for (start, end), row, length in zip(bounds, entries.rows.tolist(), lengths, strict=True):
            if end - start > 1:
                position = length - (end - start)
                first_page = self._first_seen(position) // page_size
                page_ids = group.page_table[row, first_page : -(-length // page_size)]
                self._spans.append(Span(slice(start, end), page_ids, position - first_page * page_size))

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        outputs = rotated.queries.new_empty(rotated.queries.shape)
        for tokens, page_ids, start in self._spans:
            queries = rotated.queries[tokens].transpose(0, 1)[None]
            keys, values = cache[page_ids].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : start + queries.shape[2]]
            keys = from_cache(keys, queries.dtype, rotated.kv_scales.key)
            values = from_cache(values, queries.dtype, rotated.kv_scales.value)
            outputs[tokens] = self._attend_causally(queries, keys, values, start, rotated.scoring)[0].transpose(0, 1)
        return outputs

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self._window, 0) if self._window else 0

    def _attend_causally(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, start: int, scoring: Scoring
    ) -> torch.Tensor:
        """All are [1, head, token, channel]. The first query belongs to the key at `start`."""
        if not (start or self._window or scoring.cap):
            return functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scoring.scale, enable_gqa=True
            )
        parts = []
        for block in queries.split(MASKED_QUERIES, dim=2):
            first, end = self._first_seen(start), start + block.shape[2]
            positions = torch.arange(first, end, device=queries.device)
            distances = positions[start - first :, None] - positions
            visible = (distances >= 0) & (distances < (self._window or end))
            parts.append(attend(block, keys[:, :, first:end], values[:, :, first:end], visible, scoring))
            start = end
        return torch.cat(parts, dim=2)
