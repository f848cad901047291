import torch
from torch.nn import functional


def gated_activation(inputs: torch.Tensor) -> torch.Tensor:
    gate, up = inputs.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)
