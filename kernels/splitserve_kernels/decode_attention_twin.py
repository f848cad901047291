from typing import NamedTuple

import torch

from splitserve_kernels.fp8_cache_twin import from_cache, indexable, to_cache
from splitserve_kernels.operands import GroupBatch, Rotary
from splitserve_kernels.rope_twin import rotate
from splitserve_kernels.scoring_twin import attend

# Entries attend together, padded to the longest, while that gathers no more than this many tokens.
MAX_GATHERED_TOKENS = 16384


class Bundle(NamedTuple):
    """Neighbouring entries that attend in one call."""

    entries: slice
    cache_rows: torch.Tensor  # into the cache seen as [row, channel]; [keys or values, entry, KV head, position] flat
    visible: torch.Tensor | None  # [entry, 1, 1, position]


class DecodeAttention:
    def __init__(self, group: GroupBatch, every_entry: bool) -> None:
        entries = group.batch.entries
        num_new = entries.token_starts.diff()
        self._num_entries = int((num_new > 0).sum() if every_entry else (num_new == 1).sum())
        self._group = group
        self._page_ids = group.used_page_table(self._num_entries).long()
        self._positions = group.batch.lengths[: self._num_entries].long() - 1
        self._new_rows = self._cache_rows(slice(None), self._positions[:, None]).squeeze(-1).transpose(0, 1).flatten()
        self._num_seen = (self._positions + 1).clamp(max=group.window) if group.window else self._positions + 1
        self._bundles = [self._plan_bundle(members) for members in _neighbours(self._num_seen.tolist())]

    def __call__(self, qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, outputs: torch.Tensor) -> None:
        num_kv_heads, head_dim = self._group.num_kv_heads, qkv.shape[-1]
        queries, new_keys, new_values, *_ = rotate(qkv[: self._num_entries], rotary, self._positions, num_kv_heads)
        rows, (key_scale, value_scale) = cache.view(-1, head_dim), rotary.kv_scales
        pair = [to_cache(new_keys, cache.dtype, key_scale), to_cache(new_values, cache.dtype, value_scale)]
        indexable(rows).index_copy_(0, self._new_rows, indexable(torch.cat(pair, dim=1)).view(-1, head_dim))
        for entries, cache_rows, visible in self._bundles:
            # The query heads of a KV head pass for so many queries of that head.
            grouped = queries[entries].unflatten(1, (num_kv_heads, -1))
            keys, values = rows.index_select(0, cache_rows).view(2, len(grouped), num_kv_heads, -1, head_dim)
            keys, values = from_cache(keys, qkv.dtype, key_scale), from_cache(values, qkv.dtype, value_scale)
            outputs[entries] = attend(grouped, keys, values, visible, rotary.scoring).flatten(1, 2)

    def _plan_bundle(self, entries: slice) -> Bundle:
        last_positions, num_seen = self._positions[entries, None], self._num_seen[entries, None]
        positions = last_positions + 1 - num_seen + torch.arange(int(num_seen.max()), device=num_seen.device)
        visible = positions <= last_positions
        # Padding repeats the entry's last token, because the rest of its page may hold NaN, which no mask hides.
        cache_rows = self._cache_rows(entries, positions.minimum(last_positions))
        return Bundle(entries, cache_rows.flatten(), None if visible.all() else visible[:, None, None, :])

    def _cache_rows(self, entries: slice, positions: torch.Tensor) -> torch.Tensor:
        """From [entry, position] to [keys or values, entry, KV head, position]."""
        page_size, num_kv_heads = self._group.page_size, self._group.num_kv_heads
        pages = self._page_ids[entries].gather(1, positions // page_size)
        first_rows = pages * 2 * num_kv_heads * page_size + positions % page_size
        heads = torch.arange(2 * num_kv_heads, device=positions.device).view(2, 1, num_kv_heads, 1)
        return first_rows[None, :, None, :] + heads * page_size


def _neighbours(lengths: list[int]) -> list[slice]:
    """Runs of entries whose lengths are within a factor of two, so that padding at most doubles the work."""
    runs: list[slice] = []
    shortest = longest = 0
    for entry, length in enumerate(lengths):
        shortest, longest = min(shortest, length), max(longest, length)
        if longest <= 2 * shortest and (entry + 1 - runs[-1].start) * longest <= MAX_GATHERED_TOKENS:
            runs[-1] = slice(runs[-1].start, entry + 1)
        else:
            runs.append(slice(entry, entry + 1))
            shortest = longest = length
    return runs
