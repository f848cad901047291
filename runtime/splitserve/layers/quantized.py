"""The linear layer whose weights stay quantized."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from splitserve.layers.joints import Summed
from splitserve.layers.weights import Projection, TransposedLinear, projections
from splitserve_kernels.activation_twin import gated_activation
from splitserve_kernels.operands import Norm
from splitserve_kernels.quantized import Matrix as Matrix
from splitserve_kernels.quantized import Quantized
from splitserve_kernels.quantized_linear_twin import dequantize
from splitserve_kernels.suite import Kernels


class QuantizedLinear(Projection):
    """Takes the place of `original`, with a matrix for each of its parts.

    Parts of one format are stacked into one product. Files may mix formats, and then each *segment* has its own.
    """

    def __init__(self, original: Projection, matrices: Sequence[Matrix]) -> None:
        super().__init__(original.num_inputs, original.num_outputs, original.bias, original.parts)
        self.is_stored_transposed = isinstance(original, TransposedLinear)
        self.joint = original.joint
        runs: list[list[Matrix]] = []
        for matrix in matrices:
            last = runs[-1][-1] if runs else None
            if isinstance(last, Quantized) and isinstance(matrix, Quantized) and last.alike(matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self.segments = [Quantized.stack(cast(list[Quantized], run)) if len(run) > 1 else run[0] for run in runs]
        self._takes_all_inputs = isinstance(matrices[0], Quantized) and matrices[0].order is not None

    def project(
        self, inputs: Tensor, kernels: Kernels, norm: Norm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        if self._takes_all_inputs and isinstance(self.joint, Summed):
            inputs = self.joint.widen(inputs)
        if len(self.segments) == 1:
            return _project(inputs, kernels, self.segments[0], self.bias, norm, gated, residual)
        outputs = torch.cat([_project(inputs, kernels, each, None, norm, False, None) for each in self.segments], 1)
        if self.bias is not None:
            outputs += self.bias
        if residual is not None:
            return residual.add_(outputs)
        return gated_activation(outputs) if gated else outputs


def _project(
    inputs: Tensor,
    kernels: Kernels,
    matrix: Matrix,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    if isinstance(matrix, Quantized):
        return kernels.quantized_linear(inputs, matrix, bias, norm, gated, residual)
    return kernels.linear(inputs, matrix, bias, norm, gated, residual)


def quantized_views(model: nn.Module) -> dict[str, Matrix]:
    """The memory of the quantized layers, cut up and named as the weights of an unquantized checkpoint."""
    views: dict[str, Matrix] = {}
    for path, layer in projections(model).items():
        if isinstance(layer, QuantizedLinear):
            shapes = iter(layer.stored_shapes(path).items())
            for segment in layer.segments:
                first = 0
                while first < len(segment):
                    name, (num_rows, _) = next(shapes)
                    rows, first = slice(first, first + num_rows), first + num_rows
                    views[f"{name}.weight"] = segment.rows(rows) if isinstance(segment, Quantized) else segment[rows]
    return views


def first_rows(matrix: Matrix, num_rows: int) -> Tensor:
    """Their values, on the host."""
    if not isinstance(matrix, Quantized):
        return matrix[:num_rows].cpu().float()
    values = dequantize(matrix.rows(slice(num_rows)), torch.float32)
    return (values if matrix.order is None else values[:, matrix.order.argsort()]).cpu()


def tensors_of(matrix: Matrix) -> list[Tensor]:
    return matrix.tensors if isinstance(matrix, Quantized) else [matrix]


def held_bytes(model: nn.Module) -> int:
    """Of all weights, quantized or not."""
    segments = [each for layer in model.modules() if isinstance(layer, QuantizedLinear) for each in layer.segments]
    return sum(weight.nbytes for weight in (*model.parameters(), *segments))
