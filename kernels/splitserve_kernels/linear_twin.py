import torch
from torch.nn import functional

from splitserve_kernels.activation_twin import gated_activation
from splitserve_kernels.norm_twin import rms_norm
from splitserve_kernels.operands import Norm


def linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    if norm is not None:
        inputs = rms_norm(inputs, norm)
    outputs = functional.linear(inputs, weight, bias)
    if residual is not None:
        return residual.add_(outputs)
    return gated_activation(outputs) if gated else outputs
