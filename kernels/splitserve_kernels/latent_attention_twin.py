import itertools

import torch

from splitserve_kernels.fp8_cache_twin import from_cache, indexable, to_cache
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import GroupBatch, LatentRotary
from splitserve_kernels.tree_attention_twin import seen_by_drafts

MAX_SCORES = 1 << 24  # at once, so a long prefix is met by a few queries at a time


class LatentAttention:
    def __init__(self, group: GroupBatch) -> None:
        entries = group.batch.entries
        bounds, lengths = itertools.pairwise(entries.token_starts.tolist()), group.batch.lengths.tolist()
        self._batch, self._positions = group.batch, group.batch.positions
        self._spans = []  # the tokens of each entry, and the slots of all that it has
        for (start, end), row, length in zip(bounds, entries.rows.tolist(), lengths, strict=True):
            if end > start:
                positions = torch.arange(length, device=entries.rows.device)
                pages = group.page_table[row, positions // group.page_size].long()
                self._spans.append((slice(start, end), pages * group.page_size + positions % group.page_size))

    def __call__(
        self,
        content: torch.Tensor,
        positional: torch.Tensor,
        latents: torch.Tensor,
        rotary: LatentRotary,
        cache: torch.Tensor,
    ) -> torch.Tensor:
        (num_heads, _, rank), slots = content.shape, cache.flatten(0, 1)
        keys = self._rotate(latents[:, None, rank:], rotary)[:, 0]
        new = to_cache(torch.cat([rms_norm(latents[:, :rank], rotary.norm), keys], dim=1), cache.dtype, 1.0)
        queries = torch.cat([content, self._rotate(positional, rotary).transpose(0, 1)], dim=2).float() * rotary.scale
        outputs = torch.zeros_like(content)
        for tokens, own_slots in self._spans:
            indexable(slots)[own_slots[tokens.start - tokens.stop :]] = indexable(new)[tokens]
            seen = from_cache(slots.index_select(0, own_slots), content.dtype, 1.0).float()
            size = max(MAX_SCORES // (num_heads * len(seen)), 1)
            for first in range(tokens.start, tokens.stop, size):
                block = slice(first, min(first + size, tokens.stop))
                scores = (queries[:, block] @ seen.T).masked_fill_(~self._visible(block, len(seen)), -torch.inf)
                outputs[:, block] = scores.softmax(2) @ seen[:, :rank]
        return outputs

    def _visible(self, tokens: slice, num_slots: int) -> torch.Tensor:
        if self._batch.ancestors is not None:
            return seen_by_drafts(self._batch, tokens, num_slots)
        return torch.arange(num_slots, device=self._positions.device) <= self._positions[tokens, None]

    def _rotate(self, heads: torch.Tensor, rotary: LatentRotary) -> torch.Tensor:
        """[token, head, channel]. The result has its pairs half a head apart, however they came."""
        cos, sin = rotary.cos_sin.index_select(0, self._positions).unsqueeze(1).chunk(2, dim=2)
        first, second = (heads[..., ::2], heads[..., 1::2]) if rotary.is_interleaved else heads.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(heads.dtype)
