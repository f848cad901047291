"""`linear` for quantized weights, by the fastest means for the step's size."""

import torch

from splitserve_kernels.dequantize import dequantize
from splitserve_kernels.fp8_inputs import round_inputs
from splitserve_kernels.linear import linear_with_tiles
from splitserve_kernels.linear_tiles import LinearShape, choose_tiles
from splitserve_kernels.matmul import MatmulTiles, Scaling, matmul
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.norm import rms_norm
from splitserve_kernels.operands import Norm
from splitserve_kernels.quantized import Quantized
from splitserve_kernels.quantized_matmul import quantized_matmul
from splitserve_kernels.quantized_matvec import quantized_matvec
from splitserve_kernels.quantized_tiles import Fp8Tiles, QuantizedTiles, choose_quantized_tiles


def quantized_linear(
    inputs: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    tiles = choose_quantized_tiles(weight, inputs, gated, has_bias=bias is not None)
    return quantized_linear_with_tiles(tiles, inputs, weight, bias, norm, gated, residual)


def quantized_linear_with_tiles(
    tiles: QuantizedTiles,
    inputs: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    if weight.order is not None:
        inputs, norm = (inputs if norm is None else rms_norm(inputs, norm)).index_select(1, weight.order), None
    if isinstance(tiles, MatvecTiles):
        return quantized_matvec(inputs, weight, bias, norm, gated, residual, tiles)
    if isinstance(tiles, Fp8Tiles):
        codes, token_scales = round_inputs(inputs, norm)
        outputs = matmul(
            codes, weight.codes, gated, residual, tiles, Scaling(token_scales, weight.scales, inputs.dtype)
        )
        return outputs if bias is None else outputs.add_(bias)
    if tiles is not None:
        return quantized_matmul(
            inputs if norm is None else rms_norm(inputs, norm), weight, bias, gated, residual, tiles
        )
    dense_tiles = choose_tiles(LinearShape(len(weight), weight.num_inputs, gated), len(inputs), inputs.element_size())
    # The other kernels read weights before they wait for their inputs, and these weights are only now being written.
    if not isinstance(dense_tiles, MatmulTiles) or dense_tiles.num_splits > 1:
        dense_tiles = None
    return linear_with_tiles(dense_tiles, inputs, dequantize(weight, inputs.dtype), bias, norm, gated, residual)
