"""Which kernel, with which tiles, runs a quantized layer. The rules follow measurements of Llama-3.1-8B on an H100."""

import functools

import torch
import triton

from splitserve_kernels.chaining import num_multiprocessors
from splitserve_kernels.linear_tiles import is_tuned_device
from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.quantized import FP8, RUN_CHANNELS, Quantized
from splitserve_kernels.tuning import by_count


class Fp8Tiles(MatmulTiles):
    """For `matmul`, on inputs that are rounded to FP8."""


QuantizedTiles = MatvecTiles | MatmulTiles | None  # None stands for a plain product with a dequantized copy

# A layer changes its kernel only after these token counts.
TOKEN_COUNT_LIMITS = (1, 16, 32, 64, 128, 256, 512, 8192)
MAX_UNROUNDED_TOKENS = 16
MAX_FUSED_TOKENS = 256
MAX_SPLITS = 8
FP8_TILES = (Fp8Tiles(64, 64, 256, 4, 5), Fp8Tiles(64, 128, 128, 4, 6), Fp8Tiles(128, 128, 128, 4, 5))
FUSED_TILES = {
    16: MatmulTiles(16, 64, 256, 4, 4),
    32: MatmulTiles(32, 128, 128, 8, 4),
    64: MatmulTiles(64, 128, 128, 8, 4),
    128: MatmulTiles(128, 128, 128, 8, 4),
    256: MatmulTiles(256, 128, 64, 8, 3),
}


def choose_quantized_tiles(weight: Quantized, inputs: torch.Tensor, gated: bool, has_bias: bool) -> QuantizedTiles:
    num_tokens = next((limit for limit in TOKEN_COUNT_LIMITS if len(inputs) <= limit), TOKEN_COUNT_LIMITS[-1])
    if num_tokens == 1:
        return _matvec_tiles(weight.num_inputs, weight.is_4_bit, gated)
    is_tuned = inputs.element_size() == 2 and is_tuned_device()
    if is_tuned and num_tokens > MAX_UNROUNDED_TOKENS and _suits_fp8_products(weight) and not (gated and has_bias):
        return _fp8_tiles(len(weight), num_tokens, gated)
    return _fused_tiles(len(weight), num_tokens, is_tuned) if num_tokens <= MAX_FUSED_TOKENS else None


def _suits_fp8_products(weight: Quantized) -> bool:
    is_aligned = weight.num_inputs % RUN_CHANNELS == 0 and len(weight) % 16 == 0
    return weight.rounds_inputs and weight.codes.dtype == FP8 and weight.scales.shape[1] == 1 and is_aligned


@functools.cache
def _matvec_tiles(num_inputs: int, is_4_bit: bool, gated: bool) -> MatvecTiles:
    """Each thread takes 16 bytes of every row."""
    block_inputs = min(4096 if is_4_bit or gated else 2048, triton.next_power_of_2(max(num_inputs, RUN_CHANNELS)))
    num_rows, inputs_per_warp = (8, 1024) if is_4_bit else (4, 512)
    return MatvecTiles(num_rows // (1 + gated), block_inputs, max(block_inputs // inputs_per_warp, 1))


@functools.cache
def _fp8_tiles(num_rows: int, num_tokens: int, gated: bool) -> Fp8Tiles:
    """The smallest that cover the layer in one wave."""
    for tiles in FP8_TILES:
        if _num_tiles(tiles, num_rows, num_tokens) <= num_multiprocessors():
            return tiles
    return Fp8Tiles(128, 256, 128, 8, 4 if gated else 3, persistent=True)


@functools.cache
def _fused_tiles(num_rows: int, num_tokens: int, is_tuned: bool) -> MatmulTiles:
    """Elsewhere than on the tuned device, they stay within the 99 KiB of shared memory that every GPU has."""
    tiles = by_count(FUSED_TILES, num_tokens) if is_tuned else MatmulTiles(32, 64, 64, 4, 3)
    num_programs = num_multiprocessors() * (2 if num_tokens <= 64 else 1)
    return tiles._replace(num_splits=min(max(num_programs // _num_tiles(tiles, num_rows, num_tokens), 1), MAX_SPLITS))


def _num_tiles(tiles: MatmulTiles, num_rows: int, num_tokens: int) -> int:
    return int(triton.cdiv(num_tokens, tiles.block_tokens) * triton.cdiv(num_rows, tiles.block_rows))
