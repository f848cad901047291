import torch

from splitserve_kernels.fp8_cache_twin import from_cache, indexable, to_cache
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import GroupBatch, Rotary, Rotated


def rotate(qkv: torch.Tensor, rotary: Rotary, positions: torch.Tensor, num_kv_heads: int) -> Rotated:
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    heads, values = qkv.split_with_sizes([num_heads + num_kv_heads, num_kv_heads], dim=1)
    if rotary.query_norm is not None and rotary.key_norm is not None:
        queries, keys = heads.split_with_sizes([num_heads, num_kv_heads], dim=1)
        heads = torch.cat([rms_norm(queries, rotary.query_norm), rms_norm(keys, rotary.key_norm)], dim=1)
    cos, sin = rotary.cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    heads = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
    queries, keys = heads.split_with_sizes([num_heads, num_kv_heads], dim=1)
    return Rotated(queries, keys, values)


def rotate_and_store(qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, group: GroupBatch) -> Rotated:
    queries, keys, values, *_ = rotate(qkv, rotary, group.batch.positions, group.num_kv_heads)
    scales = rotary.kv_scales
    keys, values = to_cache(keys, cache.dtype, scales.key), to_cache(values, cache.dtype, scales.value)
    stored = group.slots >= 0
    slots = group.slots[stored]
    pairs = torch.stack([indexable(keys), indexable(values)], dim=1)[stored]
    indexable(cache)[slots // group.page_size, :, :, slots % group.page_size] = pairs
    keys, values = from_cache(keys, qkv.dtype, scales.key), from_cache(values, qkv.dtype, scales.value)
    return Rotated(queries, keys, values, scales, rotary.scoring)
