"""Turns tiles of a `Quantized` matrix into floats: inside other kernels, or as a whole for a large step."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from splitserve_kernels.quantized import FP8, Quantized

MIN_FP8_ARCHITECTURE = 89
FP8_STAND_INS = {FP8: torch.uint8, torch.float8_e5m2: torch.int8}
BLOCK_ROWS, BLOCK_INPUTS = 16, 256


@functools.cache
def has_fp8() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= MIN_FP8_ARCHITECTURE)


def fp8_argument(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU without FP8 gets integers in its place, whose type still names the format."""
    return tensor.view(FP8_STAND_INS[tensor.dtype]) if tensor.dtype in FP8_STAND_INS and not has_fp8() else tensor


def weight_arguments(weight: Quantized) -> dict[str, Any]:
    return {
        "codes": fp8_argument(weight.codes),
        "scales": weight.scales,
        "offsets": weight.offsets,
        "NUM_INPUTS": weight.num_inputs,
        "ROW_CODES": weight.codes.shape[1],
        "GROUP": weight.group_size,
    }


def span_of(weight: Quantized, block_inputs: int) -> int:
    """The most channels that lie in one group wherever a tile starts."""
    return block_inputs if weight.scales.shape[1] == 1 else math.gcd(weight.group_size, block_inputs)


@triton.jit
def fp8_values(codes: tl.tensor) -> tl.tensor:
    """In float16, which holds them exactly."""
    if codes.dtype == tl.uint8:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        return bits.to(tl.float16, bitcast=True) * 256
    elif codes.dtype == tl.int8:  # noqa: RET505 (Triton compiles whatever follows a return)
        return (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        return codes.to(tl.float16)


@triton.jit
def load_codes(
    codes: tl.tensor, row_ids: tl.tensor, first: tl.tensor, ROW_CODES: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """Of `INPUTS` channels from the `first`. Past a row's end they are arbitrary, but finite."""
    PER_CODE: tl.constexpr = 8 if codes.dtype.element_ty == tl.int32 else 1
    columns = first // INPUTS * (INPUTS // PER_CODE) + tl.arange(0, INPUTS // PER_CODE)[None, :]
    pointers = codes + row_ids[:, None].to(tl.int64) * ROW_CODES + columns
    if ROW_CODES % (INPUTS // PER_CODE) == 0:
        return tl.load(pointers, eviction_policy="evict_first")
    else:  # noqa: RET505
        return tl.load(pointers, columns < ROW_CODES, other=0.0, eviction_policy="evict_first")


@triton.jit
def load_groups(
    table: tl.tensor, row_ids: tl.tensor, channels: tl.tensor, NUM_INPUTS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The scales or offsets at `row_ids` and `channels`, which broadcast."""
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS + GROUP - 1) // GROUP
    return tl.load(table + row_ids * NUM_GROUPS + tl.minimum(channels // GROUP, NUM_GROUPS - 1))


@triton.jit
def _pair(words: tl.tensor, PAIR: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Two codes of each word. As the last bits of a float of 128 or 1,024, a code needs no conversion."""
    bits = (words >> 4 * PAIR) & 0x000F000F | (0x43004300 if dtype == tl.bfloat16 else 0x64006400)
    halves = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16))
    if dtype == tl.bfloat16:
        return halves.to(tl.bfloat16, bitcast=True) - 136
    else:  # noqa: RET505
        return (halves.to(tl.float16, bitcast=True) - 1032).to(dtype)


@triton.jit
def code_values(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[row, channel]."""
    if tile.dtype == tl.int32:
        even = tl.join(_pair(tile, 0, dtype), _pair(tile, 2, dtype))
        odd = tl.join(_pair(tile, 1, dtype), _pair(tile, 3, dtype))
        runs = tl.join(even, odd).reshape(tile.shape[0], tile.shape[1] // 4, 4, 2, 4)  # row, run, word, half, pair
        return runs.permute(0, 1, 4, 2, 3).reshape(tile.shape[0], tile.shape[1] * 8)
    elif tile.dtype == tl.int8:  # noqa: RET505
        return tile.to(dtype)
    else:
        return fp8_values(tile).to(dtype)


@triton.jit
def load_spans(
    scales: tl.tensor,
    offsets: tl.tensor,
    row_ids: tl.tensor,
    first: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """A tile's scales and offsets, [row, span] each."""
    channels = first + tl.arange(0, INPUTS // SPAN)[None, :] * SPAN
    spans = load_groups(scales, row_ids[:, None], channels, NUM_INPUTS, GROUP)
    return spans, spans if offsets is None else load_groups(offsets, row_ids[:, None], channels, NUM_INPUTS, GROUP)


@triton.jit
def _spread(spans: tl.tensor, like: tl.tensor) -> tl.tensor:
    spans = spans.to(like.dtype)
    if spans.shape[1] > 1:
        spans = spans[:, :, None].broadcast_to(like.shape[0], spans.shape[1], like.shape[1] // spans.shape[1])
        spans = spans.reshape(like.shape[0], like.shape[1])
    return spans


@triton.jit
def scale_tile(values: tl.tensor, scales: tl.tensor, offsets: tl.tensor, HAS_OFFSETS: tl.constexpr) -> tl.tensor:
    """From the codes' values to the weights. Scales in float32 may be too small for float16."""
    weights = values.to(tl.float32) if scales.dtype == tl.float32 and values.dtype == tl.float16 else values
    weights *= _spread(scales, weights)
    if HAS_OFFSETS:
        weights += _spread(offsets, weights)
    return weights.to(values.dtype)


@triton.jit
def finish_products(CHAINED: tl.constexpr) -> None:
    """End each turn of a loop that multiplies weights from registers with this.

    Hopper's products read those registers in the background, and before CUDA 13.3 `ptxas` lets the next turn overwrite
    them meanwhile. See https://github.com/triton-lang/triton/issues/9433.
    """
    if CHAINED and not cuda_capability_geq(10):
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _dequantize(
    outputs: tl.tensor,
    num_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    ROW_CODES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row_ids, first = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), num_rows - 1), tl.program_id(0) * INPUTS
    values = code_values(load_codes(codes, row_ids, first, ROW_CODES, INPUTS), tl.float32)
    tile_scales, tile_offsets = load_spans(scales, offsets, row_ids, first, NUM_INPUTS, GROUP, INPUTS, SPAN)
    values = scale_tile(values, tile_scales, tile_offsets, offsets is not None)
    channels = first + tl.arange(0, INPUTS)[None, :]
    tl.store(outputs + row_ids[:, None].to(tl.int64) * NUM_INPUTS + channels, values, channels < NUM_INPUTS)


def dequantize(weight: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """[row, channel], with the channels in the order of the codes."""
    outputs = weight.scales.new_empty(len(weight), weight.num_inputs, dtype=dtype)
    _dequantize[(triton.cdiv(weight.num_inputs, BLOCK_INPUTS), triton.cdiv(len(weight), BLOCK_ROWS))](
        outputs,
        len(weight),
        **weight_arguments(weight),
        ROWS=BLOCK_ROWS,
        INPUTS=BLOCK_INPUTS,
        SPAN=span_of(weight, BLOCK_INPUTS),
    )
    return outputs
