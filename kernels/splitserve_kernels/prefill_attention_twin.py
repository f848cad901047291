import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

from splitserve_kernels.fp8_cache_twin import from_cache
from splitserve_kernels.operands import GroupBatch, Rotated

# Queries that follow a prefix need an explicit mask of queries x keys, so they attend this many at a time.
MASKED_QUERIES = 1024


class Span(NamedTuple):
    tokens: slice
    page_ids: torch.Tensor
    first_position: int


class PrefillAttention:
    def __init__(self, group: GroupBatch) -> None:
        entries = group.batch.entries
        bounds = itertools.pairwise(entries.token_starts.tolist())
        self._spans = [
            Span(slice(start, end), group.page_table[row, : -(-length // group.page_size)], length - (end - start))
            for (start, end), row, length in zip(
                bounds, entries.rows.tolist(), group.batch.lengths.tolist(), strict=True
            )
            if end - start > 1
        ]

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        outputs = rotated.queries.new_empty(rotated.queries.shape)
        for tokens, page_ids, first_position in self._spans:
            queries = rotated.queries[tokens].transpose(0, 1)[None]
            keys, values = cache[page_ids].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None]
            keys = from_cache(keys, queries.dtype, rotated.kv_scales.key)
            values = from_cache(values, queries.dtype, rotated.kv_scales.value)
            outputs[tokens] = _attend_causally(queries, keys, values, first_position)[0].transpose(0, 1)
        return outputs


def _attend_causally(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, start: int) -> torch.Tensor:
    """All are [1, head, token, channel]. The first query is at position `start`."""
    parts = []
    for block in queries.split(MASKED_QUERIES, dim=2) if start else [queries]:
        end = start + block.shape[2]
        positions = torch.arange(end, device=queries.device)
        visible = positions <= positions[start:, None] if start else None
        parts.append(
            functional.scaled_dot_product_attention(
                block, keys[:, :, :end], values[:, :, :end], visible, is_causal=not start, enable_gqa=True
            )
        )
        start = end
    return torch.cat(parts, dim=2)
