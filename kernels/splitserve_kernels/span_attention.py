"""Attention in which each token names the positions that it sees, with an optional bias by their distance."""

import math

import torch
import triton
import triton.language as tl

from splitserve_kernels.dequantize import fp8_argument
from splitserve_kernels.fp8_cache import widen
from splitserve_kernels.operands import GroupBatch, Spans
from splitserve_kernels.paged import load_keys_and_values

BLOCK_KEYS = 64
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _span_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    outputs: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    bias: tl.tensor,
    query_stride: tl.tensor,
    page_table_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_DISTANCES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, head, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_DIM)
    start, end = tl.load(starts + token), tl.load(ends + token)
    page_ids = page_table + tl.load(rows + token).to(tl.int64) * page_table_stride
    cache += head * PAGE_SIZE * HEAD_DIM
    query = tl.load(queries + token * query_stride + head * HEAD_DIM + channels, channels < HEAD_DIM, other=0.0)
    peak, total = tl.full((1,), float("-inf"), tl.float32), tl.zeros((1,), tl.float32)
    weighted = tl.zeros((BLOCK_DIM,), tl.float32)
    for first in tl.range(start, end, BLOCK_KEYS):
        positions = first + tl.arange(0, BLOCK_KEYS)
        present = positions < end
        keys, values = load_keys_and_values(
            cache, page_ids, positions, present, NUM_HEADS, HEAD_DIM, PAGE_SIZE, BLOCK_DIM
        )
        scores = tl.sum(widen(keys, tl.float32).to(tl.float32) * query.to(tl.float32)[None, :], 1)
        if bias is not None:
            distances = tl.minimum(end - 1 - positions, NUM_DISTANCES - 1)
            scores += tl.load(bias + distances * NUM_HEADS + head, present, other=0.0).to(tl.float32)
        scores = tl.where(present, scores * LOG2_E, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(weights[:, None] * widen(values, tl.float32).to(tl.float32), 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    outputs += (token * NUM_HEADS + head) * HEAD_DIM + channels
    tl.store(outputs, weighted / tl.maximum(total, 1.0), channels < HEAD_DIM)


def attend_to_spans(
    queries: torch.Tensor, cache: torch.Tensor, group: GroupBatch, spans: Spans, bias: torch.Tensor | None
) -> torch.Tensor:
    """`queries` is [token, head, channel], with a KV head for each, and scores are not scaled. An empty span gives 0.

    `bias` is contiguous, [distance from the span's last position, head]. Its last row serves all greater distances.
    """
    num_tokens, num_heads, head_dim = queries.shape
    outputs = queries.new_empty(queries.shape)
    _span_attention[(num_tokens, num_heads)](
        queries,
        fp8_argument(cache),
        outputs,
        group.page_table,
        *spans,
        bias,
        queries.stride(0),
        group.page_table.stride(0),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=group.page_size,
        NUM_DISTANCES=0 if bias is None else len(bias),
        BLOCK_KEYS=BLOCK_KEYS,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
    )
    return outputs
