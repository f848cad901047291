"""KV that is kept in FP8: rounding it on the way in, and widening it on the way out."""

import triton
import triton.language as tl

from splitserve_kernels.dequantize import fp8_values

# From a register of four codes to two float16s: of its first and third byte, or of its second and fourth.
_E4M3 = "{ .reg .b32 x; .reg .b16 y, z; prmt.b32 x, $1, 0, %s; mov.b32 {y, z}, x; cvt.rn.f16x2.e4m3x2 $0, y; }"
WIDEN_E4M3 = tl.constexpr((_E4M3 % "0x20", _E4M3 % "0x31"))
WIDEN_E5M2 = tl.constexpr(("prmt.b32 $0, $1, 0, 0x2404;", "prmt.b32 $0, $1, 0, 0x3414;"))


@triton.jit
def store_kv(slots: tl.tensor, heads: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the heads as attention will read them back."""
    if slots.dtype.element_ty.primitive_bitwidth > 8:
        tl.store(slots, heads, mask)
        return heads
    else:  # noqa: RET505 (Triton compiles whatever follows a return)
        # By hand, since only some GPUs can convert, and these values are few.
        CODE: tl.constexpr = slots.dtype.element_ty
        IS_E5M2: tl.constexpr = CODE.is_fp8e5() or CODE.is_int8()
        LARGEST: tl.constexpr = 57344.0 if IS_E5M2 else 448.0
        values = tl.div_rn(heads.to(tl.float32), scale)
        sizes = tl.minimum(tl.abs(values), LARGEST)
        # Adding a float whose last bit is worth one step of FP8 at this size rounds to the nearest step.
        exponents = tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, 127 - (14 if IS_E5M2 else 6))
        rounder = ((exponents + (21 if IS_E5M2 else 20)) << 23).to(tl.float32, bitcast=True)
        sizes = sizes + rounder - rounder
        bits = (sizes if IS_E5M2 else sizes / 256).to(tl.float16).to(tl.int16, bitcast=True) >> (8 if IS_E5M2 else 7)
        codes = (bits | tl.where(values < 0, 128, 0)).to(tl.uint8)
        tl.store(slots, codes.to(CODE, bitcast=True), mask)
        return (tl.where(values < 0, -sizes, sizes) * scale).to(heads.dtype)


@triton.jit
def for_products(queries: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """FP8 becomes float16 in one instruction, and bfloat16 in three. So the queries go to meet it."""
    if cache.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    return queries


@triton.jit
def widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Still without the scale."""
    if tile.dtype.primitive_bitwidth == 8:
        tile = fp8_values(tile).to(dtype)
    return tile


@triton.jit
def widen_half(pairs: tl.tensor, HALF: tl.constexpr, CODE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The same for the first or the second code in each 16 bits."""
    if tl.float8e4nv == CODE:
        values = tl.inline_asm_elementwise(WIDEN_E4M3[HALF], "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    elif tl.float8e5 == CODE:
        values = tl.inline_asm_elementwise(WIDEN_E5M2[HALF], "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        values = fp8_values((pairs >> 8 * HALF).to(CODE))
    return values.to(dtype)
