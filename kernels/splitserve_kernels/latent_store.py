"""Before latent attention: normalises each token's latent, rotates its key and queries, and writes its cache slot."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import store_kv
from splitserve_kernels.operands import GroupBatch, LatentRotary

BLOCK_HEADS = 16


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    mask: tl.tensor,
    cos_sin: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """[head, channel], with its pairs half a head apart, however they came."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    channels = tl.arange(0, BLOCK_ROTARY)[None, :]
    pairs, sides, mask = channels % HALF, channels // HALF % 2, mask & (channels < ROTARY_DIM)
    firsts = heads + pairs * (2 if IS_INTERLEAVED else 1)
    APART: tl.constexpr = 1 if IS_INTERLEAVED else HALF
    own = tl.load(firsts + sides * APART, mask, other=0.0).to(tl.float32)
    partner = tl.load(firsts + (1 - sides) * APART, mask, other=0.0).to(tl.float32)
    rotated = own * tl.load(cos_sin + pairs) + partner * tl.load(cos_sin + HALF + pairs) * (2 * sides - 1)
    return rotated.to(heads.dtype.element_ty)


@triton.jit(do_not_specialize=["max_decodes"])
def _store_latents(
    positional: tl.tensor,
    latents: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    token_starts: tl.tensor,
    page_table: tl.tensor,
    cos_sin: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    cache_scale: tl.tensor,
    max_decodes: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    latent_stride: tl.tensor,
    page_table_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    # An entry of one token has no slot in the batch, and its index is its token's.
    may_decode = token < max_decodes
    num_new = tl.load(token_starts + token + 1, may_decode, other=0) - tl.load(
        token_starts + token, may_decode, other=0
    )
    row = tl.load(rows + token, num_new == 1, other=0).to(tl.int64)
    page = tl.load(page_table + row * page_table_stride + position // PAGE_SIZE, num_new == 1, other=0)
    slot = tl.where(num_new == 1, page * PAGE_SIZE + position % PAGE_SIZE, tl.load(slots + token).to(tl.int64))
    cos_sin += position * ROTARY_DIM
    wait_for_inputs(CHAINED)
    if slot < 0:
        return

    channels, turning = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROTARY)[None, :]
    latents += token * latent_stride
    cache += slot * (RANK + ROTARY_DIM)
    latent = tl.load(latents + channels, channels < RANK, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * tl.load(gains + channels, channels < RANK, other=0.0)
    store_kv(cache + channels, latent.to(latents.dtype.element_ty), channels < RANK, cache_scale)
    key = _load_rotated(latents + RANK, turning >= 0, cos_sin, ROTARY_DIM, BLOCK_ROTARY, IS_INTERLEAVED)
    store_kv(cache + RANK + turning, key, turning < ROTARY_DIM, cache_scale)
    for first_head in range(0, NUM_HEADS, BLOCK_HEADS):
        heads = first_head + tl.arange(0, BLOCK_HEADS)[:, None]
        sources = positional + token * token_stride + heads * head_stride
        queries = _load_rotated(sources, heads < NUM_HEADS, cos_sin, ROTARY_DIM, BLOCK_ROTARY, IS_INTERLEAVED)
        inside = (heads < NUM_HEADS) & (turning < ROTARY_DIM)
        tl.store(rotated + (token * NUM_HEADS + heads) * ROTARY_DIM + turning, queries, inside)


def store_latents(
    positional: torch.Tensor, latents: torch.Tensor, rotary: LatentRotary, cache: torch.Tensor, group: GroupBatch
) -> torch.Tensor:
    """Returns `positional`, [token, head, channel], rotated and contiguous."""
    (num_tokens, num_heads, rotary_dim), entries = positional.shape, group.batch.entries
    rank, rotated = latents.shape[1] - rotary_dim, positional.new_empty(positional.shape)
    _store_latents[(num_tokens,)](
        positional,
        latents,
        rotated,
        fp8_argument(cache),
        group.batch.positions,
        group.slots,
        entries.rows,
        entries.token_starts,
        group.page_table,
        rotary.cos_sin,
        *rotary.norm,
        1.0,
        entries.max_decodes,
        *positional.stride()[:2],
        latents.stride(0),
        group.page_table.stride(0),
        NUM_HEADS=num_heads,
        RANK=rank,
        ROTARY_DIM=rotary_dim,
        PAGE_SIZE=group.page_size,
        IS_INTERLEAVED=rotary.is_interleaved,
        BLOCK_HEADS=BLOCK_HEADS,
        BLOCK_RANK=triton.next_power_of_2(rank),
        BLOCK_ROTARY=triton.next_power_of_2(rotary_dim),
        **chained(),
    )
    return rotated
