from collections.abc import Callable
from dataclasses import replace

import torch

from splitserve_kernels.decode_attention_twin import DecodeAttention
from splitserve_kernels.fp8_cache_twin import from_cache, indexable
from splitserve_kernels.operands import Entries, GroupBatch, Labels, Rotary, Rotated
from splitserve_kernels.scoring_twin import attend


def plan_dense_remainder(group: GroupBatch, every_entry: bool, sparse_lengths: torch.Tensor) -> Callable[..., None]:
    batch, num_new = group.batch, group.batch.entries.token_starts.diff()
    kept = ((num_new > 0 if every_entry else num_new == 1) & (sparse_lengths == 0)).nonzero()[:, 0]
    entries = Entries(batch.entries.rows[kept], torch.arange(len(kept) + 1).to(num_new), len(kept), len(kept), 0)
    decode = DecodeAttention(replace(group, batch=replace(batch, entries=entries, lengths=batch.lengths[kept])), False)

    def decode_kept(qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, outputs: torch.Tensor) -> None:
        if len(kept):
            attended = outputs[kept]
            decode(qkv[kept], rotary, cache, attended)
            outputs[kept] = attended

    return decode_kept


def copy_labels(cache: torch.Tensor, group: GroupBatch, labels: Labels) -> None:
    size, stored = group.page_size, group.slots >= 0
    slots, label_slots = group.slots[stored], labels.slots[stored]
    keys = indexable(cache)[slots // size, 0, :, slots % size]
    heavy = keys.gather(2, labels.channels.long().expand(len(keys), -1, -1))
    indexable(labels.pages)[label_slots // size, :, label_slots % size] = heavy


def attend_sparsely(
    rotated: Rotated,
    cache: torch.Tensor,
    group: GroupBatch,
    labels: Labels,
    lengths: torch.Tensor,
    budget: int,
    outputs: torch.Tensor,
) -> None:
    size, (_, num_heads, head_dim), dtype = group.page_size, outputs.shape, outputs.dtype
    kv_heads = torch.arange(num_heads, device=cache.device)[:, None] // (num_heads // group.num_kv_heads)
    scale = (rotated.scoring.scale or head_dim**-0.5) * (rotated.kv_scales.key if group.is_fp8 else 1)
    estimate_type = torch.float32 if dtype.itemsize == 4 else torch.float16
    for entry, (row, length) in enumerate(zip(group.batch.entries.rows.tolist(), lengths.tolist(), strict=True)):
        if not length:
            continue
        queries, pages = rotated.queries[entry], labels.page_table[row, : -(-length // size)]
        heavy_keys = indexable(labels.pages)[pages].transpose(0, 1).flatten(1, 2)[:, :length].view(cache.dtype)
        heavy_queries = queries.gather(1, labels.channels.long()[kv_heads[:, 0]]).unflatten(0, (group.num_kv_heads, -1))
        estimates = (heavy_queries.float() @ heavy_keys.float().mT * scale).to(estimate_type)
        chosen = estimates.flatten(0, 1).argsort(dim=1, descending=True, stable=True)[:, :budget]
        pairs = indexable(cache)[group.page_table[row, chosen // size], :, kv_heads, chosen % size].view(cache.dtype)
        keys, values = (from_cache(pairs[None, :, :, part], dtype, rotated.kv_scales[part]) for part in range(2))
        outputs[entry] = attend(queries[None, :, None], keys, values, None, rotated.scoring)[0, :, 0]
