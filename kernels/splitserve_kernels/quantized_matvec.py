"""`matvec` for quantized weights. With a quarter of the bytes to read, the instructions for each weight count too.

So an integer code is never converted. Its bits, read as a float32, are already a subnormal number, code x 2^-149, and
a GPU multiplies those at full speed. A 4-bit code then costs one mask and one multiply-add.
"""

import torch
import triton
import triton.language as tl

from splitserve_kernels.activation import silu_gate
from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.dequantize import fp8_values, load_codes, load_groups, weight_arguments
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.operands import Norm
from splitserve_kernels.quantized import Quantized

# Inputs are multiplied by the first, so that their products with subnormal codes are normal again: the second times
# the true ones.
BOOST, PRODUCT_UNIT = tl.constexpr(2.0**96), tl.constexpr(2.0**-53)


@triton.jit
def _sum_runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """One thread holds each run, so no value leaves its registers."""
    return tl.sum(values.reshape(values.shape[0], values.shape[1] // RUN, RUN), 2)


@triton.jit
def _load_inputs(inputs: tl.tensor, gains: tl.tensor, channels: tl.tensor, NUM_INPUTS: tl.constexpr) -> tl.tensor:
    """The inputs times their gains, and their squares."""
    inside = channels < NUM_INPUTS
    values = tl.load(inputs + channels, inside, other=0.0).to(tl.float32)
    return values if gains is None else values * tl.load(gains + channels, inside, other=0.0), values * values


@triton.jit
def _multiply_nibbles(words: tl.tensor, values: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """A float32's value is proportional to its bits up to the 24th."""
    return (words & (15 << BIT)).to(tl.float32, bitcast=True) * (values * (BOOST / 2**BIT))


@triton.jit
def _multiply_4_bits(
    words: tl.tensor, inputs: tl.tensor, gains: tl.tensor, first: tl.tensor, NUM_INPUTS: tl.constexpr
) -> tl.tensor:
    """For each run: the sums of code x input per row, of the inputs, and of their squares."""
    WORDS: tl.constexpr = words.shape[1]
    lanes = tl.arange(0, 2 * WORDS)[None, :]
    products = tl.zeros(words.shape, tl.float32)
    totals, squares = tl.zeros((1, 2 * WORDS), tl.float32), tl.zeros((1, 2 * WORDS), tl.float32)
    for pair in tl.static_range(4):
        channels = first + lanes // 8 * 32 + pair * 8 + lanes % 8
        values, more_squares = _load_inputs(inputs, gains, channels, NUM_INPUTS)
        totals, squares = totals + values, squares + more_squares
        low, high = values.reshape(1, WORDS, 2).split()
        products += _multiply_nibbles(words, low, 4 * pair)
        products += _multiply_nibbles(words >> pair // 2 * 8, high, 16 + pair % 2 * 4)
    totals = _sum_runs(totals, 8) * PRODUCT_UNIT
    return _sum_runs(products, 4) - 8 * totals, totals, _sum_runs(squares, 8)


@triton.jit
def _multiply_8_bits(
    tile: tl.tensor, inputs: tl.tensor, gains: tl.tensor, first: tl.tensor, NUM_INPUTS: tl.constexpr
) -> tl.tensor:
    """The same, for half runs. A thread loads 16 codes at once but only 8 inputs, so it takes two turns."""
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    halves = tile.reshape(ROWS, HALF // 8, 2, 8).permute(0, 1, 3, 2).reshape(ROWS, HALF, 2).split()
    lanes = tl.arange(0, HALF)[None, :]
    products, totals = tl.zeros((ROWS, HALF // 8), tl.float32), tl.zeros((1, HALF), tl.float32)
    squares = totals
    for half in tl.static_range(2):
        channels = first + lanes // 8 * 16 + half * 8 + lanes % 8
        values, more_squares = _load_inputs(inputs, gains, channels, NUM_INPUTS)
        totals, squares = totals + values, squares + more_squares
        if tile.dtype == tl.int8:
            products += _sum_runs((halves[half].to(tl.int32) + 128).to(tl.float32, bitcast=True) * (values * BOOST), 8)
        else:
            products += _sum_runs(fp8_values(halves[half]).to(tl.float32) * values, 8)
    totals = _sum_runs(totals, 8) * PRODUCT_UNIT
    products = products - 128 * totals if tile.dtype == tl.int8 else products * PRODUCT_UNIT
    return products, totals, _sum_runs(squares, 8)


@triton.jit
def _load_block(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_ids: tl.tensor,
    first: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    ROW_CODES: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    RUN: tl.constexpr = 32 if codes.dtype.element_ty == tl.int32 else 16
    ROW_SCALED: tl.constexpr = GROUP >= NUM_INPUTS and offsets is None
    tile = load_codes(codes, row_ids, first, ROW_CODES, INPUTS)
    # Loaded flat, the scales arrive in the threads that hold their runs.
    RUNS: tl.constexpr = INPUTS // RUN
    ROWS: tl.constexpr = row_ids.shape[0]
    rows = row_ids[:, None].broadcast_to(ROWS, RUNS).reshape(ROWS * RUNS)
    channels = first + tl.arange(0, ROWS * RUNS) % RUNS * RUN
    tile_scales = 1.0 if ROW_SCALED else load_groups(scales, rows, channels, NUM_INPUTS, GROUP).reshape(ROWS, RUNS)
    tile_offsets = (
        0.0 if offsets is None else load_groups(offsets, rows, channels, NUM_INPUTS, GROUP).reshape(ROWS, RUNS)
    )
    return tile, tile_scales, tile_offsets


@triton.jit
def _multiply_block(
    block: tl.tensor,
    inputs: tl.tensor,
    gains: tl.tensor,
    first: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
) -> tl.tensor:
    tile, tile_scales, tile_offsets = block
    if tile.dtype == tl.int32:
        products, totals, squares = _multiply_4_bits(tile, inputs, gains, first, NUM_INPUTS)
    else:
        products, totals, squares = _multiply_8_bits(tile, inputs, gains, first, NUM_INPUTS)
    products *= tile_scales
    return products + tile_offsets * totals if HAS_OFFSETS else products, squares


@triton.jit
def _quantized_matvec(
    inputs: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    outputs: tl.tensor,
    eps: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    ROW_CODES: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    ROWS_PER_OUTPUT: tl.constexpr = 2 if GATED else 1
    lanes, first_output = tl.arange(0, OUTPUTS * ROWS_PER_OUTPUT), tl.program_id(0) * OUTPUTS
    row_ids = first_output + lanes // ROWS_PER_OUTPUT
    if NUM_OUTPUTS % OUTPUTS:
        row_ids = tl.minimum(row_ids, NUM_OUTPUTS - 1)
    row_ids += lanes % ROWS_PER_OUTPUT * NUM_OUTPUTS
    block = _load_block(codes, scales, offsets, row_ids, 0, NUM_INPUTS, ROW_CODES, GROUP, INPUTS)
    row_scales = tl.load(scales + row_ids).to(tl.float32) if GROUP >= NUM_INPUTS and offsets is None else 1.0

    wait_for_inputs(CHAINED)
    targets = first_output + tl.arange(0, OUTPUTS)
    residual = tl.load(outputs + targets, targets < NUM_OUTPUTS).to(tl.float32) if ACCUMULATE else 0.0
    products, squares = _multiply_block(block, inputs, gains, 0, NUM_INPUTS, offsets is not None)
    for first in tl.range(INPUTS, NUM_INPUTS, INPUTS):
        later = _load_block(codes, scales, offsets, row_ids, first, NUM_INPUTS, ROW_CODES, GROUP, INPUTS)
        more_products, more_squares = _multiply_block(later, inputs, gains, first, NUM_INPUTS, offsets is not None)
        products, squares = products + more_products, squares + more_squares

    result = tl.sum(products, 1) * (1 / PRODUCT_UNIT) * row_scales
    if gains is not None:
        result *= tl.rsqrt(tl.sum(squares) / NUM_INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + row_ids).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (OUTPUTS, 2)))
        result = silu_gate(gate, up)
    tl.store(outputs + targets, result + residual, targets < NUM_OUTPUTS)


def quantized_matvec(
    inputs: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: torch.Tensor | None,
    tiles: MatvecTiles,
) -> torch.Tensor:
    num_outputs = len(weight) // (2 if gated else 1)
    outputs = inputs.new_empty(1, num_outputs) if residual is None else residual
    gains, eps = norm or (None, 0.0)
    _quantized_matvec[(triton.cdiv(num_outputs, tiles.block_outputs),)](
        inputs,
        bias,
        gains,
        outputs,
        eps,
        **weight_arguments(weight),
        NUM_OUTPUTS=num_outputs,
        GATED=gated,
        ACCUMULATE=residual is not None,
        OUTPUTS=tiles.block_outputs,
        INPUTS=tiles.block_inputs,
        num_warps=tiles.num_warps,
        **chained(),
    )
    return outputs
