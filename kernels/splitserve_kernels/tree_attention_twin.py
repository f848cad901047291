import torch
from torch.nn import functional

from splitserve_kernels.fp8_cache_twin import from_cache
from splitserve_kernels.operands import Batch, GroupBatch, Rotated
from splitserve_kernels.scoring_twin import attend


def seen_by_drafts(batch: Batch, tokens: slice, num_slots: int) -> torch.Tensor:
    """[token, slot], over the last `num_slots` of the tokens' entry."""
    assert batch.ancestors is not None
    bits = batch.ancestors[tokens, None] >> torch.arange(batch.num_draft_slots, device=batch.ancestors.device) & 1
    return functional.pad(bits.bool(), (num_slots - batch.num_draft_slots, 0), value=True)


class TreeAttention:
    def __init__(self, group: GroupBatch) -> None:
        batch, page_size = group.batch, group.page_size
        width = batch.entries.num_tokens // len(batch.entries)
        self._entries = []
        for entry, (row, length) in enumerate(zip(batch.entries.rows.tolist(), batch.lengths.tolist(), strict=True)):
            if length:
                tokens, window = slice(entry * width, (entry + 1) * width), group.window or length
                first = max(length - batch.num_draft_slots + 1 - window, 0)
                slots = torch.arange(first, length, device=batch.lengths.device)
                visible = seen_by_drafts(batch, tokens, len(slots)) & (slots > batch.positions[tokens, None] - window)
                self._entries.append((tokens, group.page_table[row, slots // page_size], slots % page_size, visible))

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        outputs = rotated.queries.new_zeros(rotated.queries.shape)
        for tokens, page_ids, offsets, visible in self._entries:
            queries = rotated.queries[tokens].transpose(0, 1)[None]
            keys, values = cache[page_ids, :, :, offsets].permute(1, 2, 0, 3)[:, None]
            keys = from_cache(keys, queries.dtype, rotated.kv_scales.key)
            values = from_cache(values, queries.dtype, rotated.kv_scales.value)
            outputs[tokens] = attend(queries, keys, values, visible, rotated.scoring)[0].transpose(0, 1)
        return outputs
