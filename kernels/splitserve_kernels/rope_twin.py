import torch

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
    rotated = rotate(qkv, rotary, group.batch.positions, group.num_kv_heads)
    stored = group.slots >= 0
    slots = group.slots[stored]
    pairs = torch.stack([rotated.keys, rotated.values], dim=1)[stored]
    cache[slots // group.page_size, :, :, slots % group.page_size] = pairs
    return rotated
