"""Layers that are little more than their weights. All start uninitialised, for `loading` to fill."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from splitserve.layers.context import StepContext
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import Norm


def _uninitialised(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _uninitialised(vocab_size, width, dtype=dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, token_ids)


class RMSNorm(nn.Module):
    """Within a model, a norm runs inside the kernel of the layer that follows it, and not by `forward`."""

    def __init__(self, width: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _uninitialised(width, dtype=dtype)
        self.operand = Norm(self.weight, eps)

    def forward(self, inputs: Tensor) -> Tensor:
        return rms_norm(inputs, self.operand)


class Linear(nn.Module):
    """A projection, which also takes on the norm before it and the gate or residual after it, so that they can fuse."""

    def __init__(self, num_inputs: int, num_outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _uninitialised(num_outputs, num_inputs, dtype=dtype)
        self.bias = _uninitialised(num_outputs, dtype=dtype) if bias else None

    def forward(
        self,
        inputs: Tensor,
        context: StepContext,
        norm: RMSNorm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """With `gated`, returns silu(first half) x second half. With `residual`, adds to that in place."""
        operand = None if norm is None else norm.operand
        return context.kernels.linear(inputs, self.weight, self.bias, operand, gated, residual)


class StackedLinear(Linear):
    """Several projections of one input as one product. `parts` has their names in checkpoints, and their widths."""

    def __init__(self, num_inputs: int, parts: Mapping[str, int], bias: bool, dtype: torch.dtype) -> None:
        super().__init__(num_inputs, sum(parts.values()), bias, dtype)
        self.parts = parts
