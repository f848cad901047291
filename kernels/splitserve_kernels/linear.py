"""A linear layer together with what surrounds it in a transformer, by the fastest means for its size."""

import torch
from torch.nn import functional

from splitserve_kernels.activation import gated_activation
from splitserve_kernels.linear_tiles import LinearShape, Tiles, choose_tiles
from splitserve_kernels.matmul import MatmulTiles, matmul
from splitserve_kernels.matvec import MatvecTiles, matvec
from splitserve_kernels.narrow_matmul import NarrowTiles, narrow_matmul
from splitserve_kernels.norm import rms_norm
from splitserve_kernels.operands import Norm
from splitserve_kernels.split_matmul import split_matmul


def linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Normalise `inputs`, project them, then either gate the result's halves or add it to `residual` in place.

    `inputs` is [token, input channel] and `weight` is [row, input channel]. All tensors are contiguous.
    """
    shape = LinearShape(weight.shape[0], weight.shape[1], gated)
    tiles = choose_tiles(shape, inputs.shape[0], inputs.element_size())
    return linear_with_tiles(tiles, inputs, weight, bias, norm, gated, residual)


def linear_with_tiles(
    tiles: Tiles,
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    if isinstance(tiles, MatvecTiles):
        return matvec(inputs, weight, bias, norm, gated, residual, tiles)
    if isinstance(tiles, NarrowTiles):
        return narrow_matmul(inputs, weight, bias, norm, gated, residual, tiles)
    if norm is not None:
        inputs = rms_norm(inputs, norm)
    if isinstance(tiles, MatmulTiles) and bias is None:
        if tiles.num_splits > 1 and not gated:
            return split_matmul(inputs, weight, residual, tiles)
        return matmul(inputs, weight, gated, residual, tiles)
    if residual is not None:
        residual.addmm_(inputs, weight.T)
        return residual if bias is None else residual.add_(bias)
    outputs = functional.linear(inputs, weight, bias)
    return gated_activation(outputs) if gated else outputs
