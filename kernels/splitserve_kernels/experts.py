"""The experts of a layer as two grouped products. No launch depends on the routing, so a CUDA graph can hold them.

A *pair* is a token with one of its experts, numbered token x chosen + place. Pairs are sorted by expert. A program
has some rows of one expert and goes through all its pairs, so the weights of an expert without any are never read.

With far fewer pairs than experts, nearly all those programs would start only to find nothing to do. Then nothing is
sorted, and a program has one pair.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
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
from splitserve_kernels.operands import Choices
from splitserve_kernels.quantized import Matrix, Quantized

MIN_EXPERTS_PER_UNSORTED_PAIR = 4  # so that few experts are read twice
SORT_BLOCK = 1024
SUM_BLOCK = 512
# For a step whose average expert has no more pairs than the first has tokens, and for a larger one.
FEW_PAIRS_TILES = MatmulTiles(block_tokens=16, block_rows=128, block_inputs=128, num_warps=4, num_stages=4)
MANY_PAIRS_TILES = MatmulTiles(block_tokens=64, block_rows=128, block_inputs=64, num_warps=4, num_stages=3)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_pairs(
    chosen_experts: tl.tensor,
    sorted_pairs: tl.tensor,
    spans: tl.tensor,
    num_pairs: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`spans` is [expert, start or end] within `sorted_pairs`."""
    let_next_start(CHAINED)
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_inputs(CHAINED)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_pairs, BLOCK):
        owners = tl.load(chosen_experts + first + offsets, first + offsets < num_pairs, other=expert)
        earlier += (owners < expert).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(spans + 2 * expert, end)
    for first in range(0, num_pairs, BLOCK):
        is_own = tl.load(chosen_experts + first + offsets, first + offsets < num_pairs, other=-1) == expert
        tl.store(sorted_pairs + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + offsets, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(spans + 2 * expert + 1, end)


@triton.jit
def _expert_matmul(
    inputs: tl.tensor,
    outputs: tl.tensor,
    chosen_experts: tl.tensor,
    sorted_pairs: tl.tensor,
    spans: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    ROW_CODES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`outputs` is [pair, channel]. Without `scales`, the codes are the weights themselves."""
    let_next_start(CHAINED)
    PARTS: tl.constexpr = 2 if GATED else 1
    OUTPUTS: tl.constexpr = ROWS // PARTS
    lanes, first_output = tl.arange(0, ROWS), tl.program_id(0) * OUTPUTS
    wait_for_inputs(CHAINED)
    if spans is None:
        start = tl.program_id(1)
        expert, end = tl.load(chosen_experts + start), start + 1
    else:
        expert = tl.program_id(1)
        start, end = tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1)
    row_ids = tl.minimum(first_output + lanes % OUTPUTS, NUM_OUTPUTS - 1)
    row_ids += (expert * PARTS + lanes // OUTPUTS) * NUM_OUTPUTS
    targets = first_output + tl.arange(0, OUTPUTS)[:, None]
    for first_pair in range(start, end, PAIRS):
        places = first_pair + tl.arange(0, PAIRS)
        pairs = tl.minimum(places, end - 1).to(tl.int64)
        if spans is not None:
            pairs = tl.load(sorted_pairs + pairs).to(tl.int64)
        sources = inputs + (pairs // PAIRS_PER_INPUT)[:, None] * NUM_INPUTS
        result = tl.zeros((ROWS, PAIRS), tl.float32)
        for first in range(0, NUM_INPUTS, INPUTS):
            channels = first + tl.arange(0, INPUTS)[None, :]
            values = tl.load(sources + channels, channels < NUM_INPUTS, other=0.0)
            weights = load_codes(codes, row_ids, first, ROW_CODES, INPUTS)
            if scales is not None:
                tile_scales, tile_offsets = load_spans(scales, offsets, row_ids, first, NUM_INPUTS, GROUP, INPUTS, SPAN)
                weights = scale_tile(code_values(weights, values.dtype), tile_scales, tile_offsets, offsets is not None)
            result = tl.dot(weights, values.T, result, input_precision="ieee")
            if scales is not None:
                finish_products(CHAINED)
        if GATED:
            gate, up = result.reshape(2, OUTPUTS, PAIRS).permute(1, 2, 0).split()
            finished = silu_gate(gate, up)
        else:
            finished = result
        inside = (places[None, :] < end) & (targets < NUM_OUTPUTS)
        tl.store(outputs + pairs[None, :] * NUM_OUTPUTS + targets, finished, inside)


@triton.jit
def _add_pairs(
    pairs: tl.tensor,
    chosen_weights: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    wait_for_inputs(CHAINED)
    total = tl.load(residual + token * WIDTH + channels, inside).to(tl.float32)
    for place in tl.static_range(NUM_CHOSEN):
        pair = token * NUM_CHOSEN + place
        total += tl.load(chosen_weights + pair) * tl.load(pairs + pair * WIDTH + channels, inside).to(tl.float32)
    tl.store(residual + token * WIDTH + channels, total, inside)


def add_experts(
    inputs: torch.Tensor, choices: Choices, gate_up: Matrix, down: Matrix, residual: torch.Tensor
) -> torch.Tensor:
    """Adds to `residual` in place. The matrices have the experts' rows one after the other, gates before ups."""
    (num_tokens, num_chosen), num_experts = choices.experts.shape, choices.num_experts
    num_pairs, width = num_tokens * num_chosen, inputs.shape[1]
    sorted_pairs, spans, num_spans = None, None, num_pairs
    if num_pairs * MIN_EXPERTS_PER_UNSORTED_PAIR > num_experts:
        sorted_pairs, spans = choices.experts.new_empty(num_pairs), choices.experts.new_empty(num_experts, 2)
        _sort_pairs[(num_experts,)](choices.experts, sorted_pairs, spans, num_pairs, SORT_BLOCK, **chained())
        num_spans = num_experts
    tiles = FEW_PAIRS_TILES if num_pairs <= FEW_PAIRS_TILES.block_tokens * num_experts else MANY_PAIRS_TILES
    block_inputs = tiles.block_inputs * 2 // inputs.itemsize

    def project(values: torch.Tensor, matrix: Matrix, gated: bool) -> torch.Tensor:
        num_parts = 2 if gated else 1
        outputs = inputs.new_empty(num_pairs, len(matrix) // num_experts // num_parts)
        _expert_matmul[(triton.cdiv(outputs.shape[1], tiles.block_rows // num_parts), num_spans)](
            values,
            outputs,
            choices.experts,
            sorted_pairs,
            spans,
            **_matrix_arguments(matrix, block_inputs),
            NUM_OUTPUTS=outputs.shape[1],
            PAIRS_PER_INPUT=num_pairs // len(values),
            GATED=gated,
            PAIRS=tiles.block_tokens,
            ROWS=tiles.block_rows,
            INPUTS=block_inputs,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            **chained(),
        )
        return outputs

    pairs = project(project(inputs, gate_up, gated=True), down, gated=False)
    grid = num_tokens, triton.cdiv(width, SUM_BLOCK)
    _add_pairs[grid](pairs, choices.weights, residual, width, num_chosen, SUM_BLOCK, **chained())
    return residual


def _matrix_arguments(matrix: Matrix, block_inputs: int) -> dict[str, Any]:
    if isinstance(matrix, Quantized):
        return weight_arguments(matrix) | {"SPAN": span_of(matrix, block_inputs)}
    sizes = dict.fromkeys(("NUM_INPUTS", "ROW_CODES", "GROUP", "SPAN"), matrix.shape[1])
    return {"codes": matrix, "scales": None, "offsets": None} | sizes
