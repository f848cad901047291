"""A linear layer for a batch of decodes, which widens its quantized weights on their way to the tensor cores."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import CACHE_LINE_BYTES, chained, let_next_start, prefetch, wait_for_inputs
from splitserve_kernels.dequantize import (
    code_values,
    finish_products,
    load_codes,
    load_spans,
    scale_tile,
    span_of,
    weight_arguments,
)
from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.quantized import Quantized
from splitserve_kernels.split_matmul import sum_splits

PREFETCH_LINES_PER_ROW = tl.constexpr(4)


@triton.jit(do_not_specialize=["num_tokens"])
def _quantized_matmul(
    inputs: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    ROW_CODES: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`outputs` is [token, split, channel]."""
    let_next_start(CHAINED)
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    ROW_SCALED: tl.constexpr = GROUP >= NUM_INPUTS and offsets is None
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    lanes, first_output, split = tl.arange(0, ROWS), tl.program_id(1) * OUTPUTS, tl.program_id(2)
    row_ids = tl.minimum(first_output + lanes % OUTPUTS, num_outputs - 1) + lanes // OUTPUTS * num_outputs
    start = split * SPLIT_INPUTS
    LINE: tl.constexpr = CACHE_LINE_BYTES * 8 // codes.dtype.element_ty.primitive_bitwidth
    columns = start // (8 if codes.dtype.element_ty == tl.int32 else 1) + tl.arange(0, PREFETCH_LINES_PER_ROW) * LINE
    prefetch(codes + row_ids[:, None].to(tl.int64) * ROW_CODES + tl.minimum(columns, ROW_CODES - 1)[None, :], CHAINED)
    tile_scales, tile_offsets = load_spans(scales, offsets, row_ids, start, NUM_INPUTS, GROUP, INPUTS, SPAN)

    wait_for_inputs(CHAINED)
    inputs += tl.minimum(tokens, num_tokens - 1)[:, None].to(tl.int64) * NUM_INPUTS
    result = tl.zeros((ROWS, TOKENS), tl.float32)
    for block in range(tl.cdiv(tl.minimum(SPLIT_INPUTS, NUM_INPUTS - start), INPUTS)):
        first = start + block * INPUTS
        channels = first + tl.arange(0, INPUTS)[None, :]
        values = tl.load(inputs + channels, channels < NUM_INPUTS, other=0.0)
        weights = code_values(load_codes(codes, row_ids, first, ROW_CODES, INPUTS), values.dtype)
        if not ROW_SCALED:
            # Triton fetches no loads this small ahead of time, so the loop does.
            ahead = load_spans(scales, offsets, row_ids, first + INPUTS, NUM_INPUTS, GROUP, INPUTS, SPAN)
            weights = scale_tile(weights, tile_scales, tile_offsets, offsets is not None)
            tile_scales, tile_offsets = ahead
        # On the left, the weights go from registers straight into the product.
        result = tl.dot(weights, values.T, result, input_precision="ieee")
        finish_products(CHAINED)

    if ROW_SCALED:
        result *= tl.load(scales + row_ids).to(tl.float32)[:, None]
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + row_ids).to(tl.float32), 0.0)[:, None]
    if GATED:
        gate, up = result.reshape(2, OUTPUTS, TOKENS).permute(1, 2, 0).split()
        result = silu_gate(gate, up)
    targets = first_output + tl.arange(0, OUTPUTS)[:, None]
    outputs += (tokens[None, :].to(tl.int64) * tl.num_programs(2) + split) * num_outputs + targets
    inside = (tokens[None, :] < num_tokens) & (targets < num_outputs)
    if ACCUMULATE:
        result += tl.load(outputs, inside).to(tl.float32)
    tl.store(outputs, result, inside)


def quantized_matmul(
    inputs: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None,
    gated: bool,
    residual: torch.Tensor | None,
    tiles: MatmulTiles,
) -> torch.Tensor:
    """`tiles.num_splits` is an upper bound, and a gated layer is never split."""
    (num_tokens, num_inputs), rows_per_output = inputs.shape, 2 if gated else 1
    num_outputs = len(weight) // rows_per_output
    split_inputs = triton.cdiv(num_inputs, (1 if gated else tiles.num_splits) * tiles.block_inputs) * tiles.block_inputs
    num_splits = triton.cdiv(num_inputs, split_inputs)
    outputs = inputs.new_empty(num_tokens, num_outputs) if residual is None else residual
    is_split = num_splits > 1
    partials = inputs.new_empty(num_tokens, num_splits, num_outputs, dtype=torch.float32) if is_split else outputs
    num_row_blocks = triton.cdiv(num_outputs, tiles.block_rows // rows_per_output)
    _quantized_matmul[(triton.cdiv(num_tokens, tiles.block_tokens), num_row_blocks, num_splits)](
        inputs,
        bias,
        partials,
        num_tokens,
        num_outputs,
        **weight_arguments(weight),
        GATED=gated,
        ACCUMULATE=residual is not None and not is_split,
        TOKENS=tiles.block_tokens,
        ROWS=tiles.block_rows,
        INPUTS=tiles.block_inputs,
        SPAN=span_of(weight, tiles.block_inputs),
        SPLIT_INPUTS=split_inputs,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **chained(),
    )
    return sum_splits(partials, outputs, accumulate=residual is not None) if is_split else outputs
