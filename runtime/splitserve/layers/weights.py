"""Layers that are little more than their weights. All start uninitialised, for `loading` to fill."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.layers.context import StepContext
from splitserve.layers.joints import Joint
from splitserve.progress import tracked
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import Norm
from splitserve_kernels.suite import Kernels


def uninitialised(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = uninitialised(vocab_size, width, dtype=dtype)
        self.gain = 1.0
        self.joint: Joint | None = None

    def forward(self, token_ids: Tensor) -> Tensor:
        embeddings = rows_at(self.weight, token_ids, self.joint)
        return embeddings if self.gain == 1 else embeddings.mul_(self.gain)


def rows_at(table: Tensor, ids: Tensor, joint: Joint | None) -> Tensor:
    return table.index_select(0, ids) if joint is None else joint.look_up(table, ids)


class RMSNorm(nn.Module):
    """Within a model, a norm runs inside the kernel of the layer that follows it, and not by `forward`."""

    def __init__(self, width: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = uninitialised(width, dtype=dtype)
        self.operand = Norm(self.weight, eps)

    def forward(self, inputs: Tensor) -> Tensor:
        return rms_norm(inputs, self.operand)


class OffsetRMSNorm(RMSNorm):
    """Its gains are 1 more than its weight, and `derive_weights` works them out."""

    def __init__(self, width: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__(width, eps, dtype)
        self.gains = nn.Buffer(torch.empty(width, dtype=dtype), persistent=False)
        self.operand = Norm(self.gains, eps)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = uninitialised(width, dtype=dtype), uninitialised(width, dtype=dtype)
        self._eps = eps

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.layer_norm(inputs, self.weight.shape, self.weight, self.bias, self._eps)


class Projection(nn.Module):
    """A linear layer, which also takes on the norm before it and the gate or residual after it, so that they can fuse.

    Models are built with `Linear`, and `replace_projections` puts other kinds in its place.
    """

    def __init__(self, num_inputs: int, num_outputs: int, bias: Tensor | None, parts: Mapping[str, int]) -> None:
        """`parts` has the names in checkpoints, and the widths, of the projections that are stacked here, if any."""
        super().__init__()
        self.num_inputs, self.num_outputs, self.parts = num_inputs, num_outputs, parts
        self.bias = bias
        self.joint: Joint | None = None  # if other ranks have the rest of it

    def forward(
        self,
        inputs: Tensor,
        context: StepContext,
        norm: RMSNorm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """With `gated`, returns silu(first half) x second half. With `residual`, adds to that in place."""
        if self.joint is None:
            return self._adapted(inputs, context, norm, gated, residual)
        return self.joint.after(self._adapted(inputs, context, norm, gated, self.joint.before(residual)))

    def _adapted(
        self, inputs: Tensor, context: StepContext, norm: RMSNorm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        kernels, adapters = context.kernels, context.adapters
        if adapters is None or self not in adapters.weights:
            return self.project(inputs, kernels, None if norm is None else norm.operand, gated, residual)
        inputs = inputs if norm is None else kernels.rms_norm(inputs, norm.operand)
        outputs = self.project(inputs, kernels, None, False, residual)
        return kernels.add_adapters(outputs, inputs, adapters.weights[self], adapters.slots, gated)

    def project(
        self, inputs: Tensor, kernels: Kernels, norm: Norm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def stored_shapes(self, path: str) -> dict[str, tuple[int, int]]:
        """The matrices that a checkpoint has for the layer at `path`, by their layers' names there."""
        parent = path.rpartition(".")[0]
        widths = {f"{parent}.{part}": width for part, width in self.parts.items()} or {path: self.num_outputs}
        return {name: (width, self.num_inputs) for name, width in widths.items()}


class Linear(Projection):
    def __init__(self, num_inputs: int, num_outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__(num_inputs, num_outputs, uninitialised(num_outputs, dtype=dtype) if bias else None, {})
        self.weight = uninitialised(num_outputs, num_inputs, dtype=dtype)

    def project(
        self, inputs: Tensor, kernels: Kernels, norm: Norm | None, gated: bool, residual: Tensor | None
    ) -> Tensor:
        return kernels.linear(inputs, self.weight, self.bias, norm, gated, residual)


class StackedLinear(Linear):
    """Several projections of one input as one product."""

    def __init__(self, num_inputs: int, parts: Mapping[str, int], bias: bool, dtype: torch.dtype) -> None:
        super().__init__(num_inputs, sum(parts.values()), bias, dtype)
        self.parts = parts


class TransposedLinear(Linear):
    """Checkpoints have its weight as [input channel, output channel]."""


def projections(model: nn.Module) -> dict[str, Projection]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Projection)}


def num_projection_weights(model: nn.Module) -> int:
    return sum(layer.num_inputs * layer.num_outputs for layer in projections(model).values())


def replace_projections(
    model: nn.Module, replace: Callable[[Projection, dict[str, tuple[int, int]]], Projection]
) -> None:
    """`replace` gets each layer with its `stored_shapes`, and returns it or another."""
    for path, layer in tracked("Loading the quantized layers", projections(model).items()):
        model.set_submodule(path, replace(layer, layer.stored_shapes(path)))


def allocate(model: nn.Module, device: torch.device) -> None:
    """Gives memory to the parameters that have none. Each stays the same object, since layers share some."""
    for parameter in model.parameters():
        if parameter.is_meta:
            with device:
                torch.utils.swap_tensors(parameter, uninitialised(*parameter.shape, dtype=parameter.dtype))
    for buffer in model.buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=device))


def derive_weights(model: nn.Module, locate: Callable[[Tensor], Tensor] = lambda weight: weight) -> None:
    """After any change of its parameters. `locate` gives the place of a weight's values."""
    for layer in model.modules():
        if isinstance(layer, OffsetRMSNorm):
            locate(layer.gains).copy_(locate(layer.weight) + 1)
