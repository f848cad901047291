import torch
from torch.nn import functional

from splitserve_kernels.operands import Norm


def rms_norm(inputs: torch.Tensor, norm: Norm) -> torch.Tensor:
    return functional.rms_norm(inputs, norm.weight.shape, norm.weight, norm.eps)
