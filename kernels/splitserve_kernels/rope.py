"""Rotary position embedding of queries and keys, with their per-head norms and the write of KV into its pages."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import store_kv
from splitserve_kernels.operands import GroupBatch, Rotary, Rotated


@triton.jit
def _partners(HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """Per channel, the one that it rotates with."""
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.where(channels < HEAD_DIM // 2, channels + HEAD_DIM // 2, channels - HEAD_DIM // 2)


@triton.jit
def load_rotation(cos_sin: tl.tensor, gains: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """The factors, [1, channel] each, of a channel and of its partner at the position whose table row is `cos_sin`."""
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    inside, in_first_half = channels < HEAD_DIM, channels < HEAD_DIM // 2
    frequencies = tl.where(in_first_half, channels, channels - HEAD_DIM // 2)
    own = tl.load(cos_sin + frequencies, inside, other=0.0)
    partner = tl.load(cos_sin + HEAD_DIM // 2 + frequencies, inside, other=0.0) * tl.where(in_first_half, -1.0, 1.0)
    if gains is not None:
        own *= tl.load(gains + channels, inside, other=0.0).to(tl.float32)
        partner *= tl.load(gains + _partners(HEAD_DIM, BLOCK_DIM), inside, other=0.0).to(tl.float32)
    return own, partner


@triton.jit
def load_rotated(
    heads: tl.tensor,
    mask: tl.tensor,
    rotation: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """The heads that start at `heads`, [head, 1], rotated; normalised first unless `eps` is None."""
    own = tl.load(heads + tl.arange(0, BLOCK_DIM)[None, :], mask, other=0.0).to(tl.float32)
    partner = tl.load(heads + _partners(HEAD_DIM, BLOCK_DIM), mask, other=0.0).to(tl.float32)
    rotated = own * rotation[0] + partner * rotation[1]
    if eps is not None:
        rotated *= tl.rsqrt(tl.sum(own * own, 1) / HEAD_DIM + eps)[:, None]
    return rotated.to(heads.dtype.element_ty)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    eps: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    cos_sin += tl.load(positions + token).to(tl.int64) * HEAD_DIM
    query_rotation = load_rotation(cos_sin, query_gains, HEAD_DIM, BLOCK_DIM)
    key_rotation = load_rotation(cos_sin, key_gains, HEAD_DIM, BLOCK_DIM)
    wait_for_inputs(CHAINED)
    if slot < 0:
        return

    qkv += token * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM
    IS_FP8: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth == 8
    rotated += token * (NUM_HEADS + (2 if IS_FP8 else 1) * NUM_KV_HEADS) * HEAD_DIM
    heads, channels = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    kv_mask = (heads < NUM_KV_HEADS) & (channels < HEAD_DIM)
    keys = load_rotated(qkv + (NUM_HEADS + heads) * HEAD_DIM, kv_mask, key_rotation, eps, HEAD_DIM, BLOCK_DIM)
    values = tl.load(qkv + (NUM_HEADS + NUM_KV_HEADS + heads) * HEAD_DIM + channels, kv_mask)
    for first_head in tl.static_range(0, NUM_HEADS, BLOCK_HEADS):
        offsets = (first_head + heads) * HEAD_DIM
        mask = (first_head + heads < NUM_HEADS) & (channels < HEAD_DIM)
        queries = load_rotated(qkv + offsets, mask, query_rotation, eps, HEAD_DIM, BLOCK_DIM)
        tl.store(rotated + offsets + channels, queries, mask)

    cache += ((slot // PAGE_SIZE * 2 * NUM_KV_HEADS + heads) * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM + channels
    rotated += (NUM_HEADS + heads) * HEAD_DIM + channels
    tl.store(rotated, store_kv(cache, keys, kv_mask, key_scale), kv_mask)
    values = store_kv(cache + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, values, kv_mask, value_scale)
    if IS_FP8:
        tl.store(rotated + NUM_KV_HEADS * HEAD_DIM, values, kv_mask)


def rotary_arguments(rotary: Rotary) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, float | None]:
    """`rotary` as a kernel's `cos_sin`, `query_gains`, `key_gains` and `eps`."""
    if rotary.query_norm is None or rotary.key_norm is None:
        return rotary.cos_sin, None, None, None
    return rotary.cos_sin, rotary.query_norm.weight, rotary.key_norm.weight, rotary.query_norm.eps


def rotate_and_store(qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, group: GroupBatch) -> Rotated:
    """Handles the tokens that have a slot, and leaves the others' results undefined.

    `qkv` is contiguous, [token, head, channel], with the query heads first, then the key heads, then the value heads.
    """
    num_tokens, _, head_dim = qkv.shape
    num_kv_heads = group.num_kv_heads
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    is_fp8 = cache.itemsize == 1  # then the values change too
    rotated = qkv.new_empty(num_tokens, num_heads + (1 + is_fp8) * num_kv_heads, head_dim)
    _rotate_and_store[(num_tokens,)](
        qkv,
        rotated,
        fp8_argument(cache),
        group.batch.positions,
        group.slots,
        *rotary_arguments(rotary),
        *rotary.kv_scales,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=group.page_size,
        BLOCK_HEADS=triton.next_power_of_2(num_kv_heads),
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        num_warps=2,
        **chained(),
    )
    keys, values = rotated.narrow(1, num_heads, num_kv_heads), (rotated if is_fp8 else qkv)[:, -num_kv_heads:]
    return Rotated(rotated[:, :num_heads], keys, values, rotary.kv_scales, rotary.scoring)
