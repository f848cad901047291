from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from splitserve_kernels import linear_twin
from splitserve_kernels.cpu.library import address, load_library
from splitserve_kernels.operands import Norm

MAX_TOKENS = 64
AMX_TOKENS = 16  # of a tile, in amx.h


class Linear:
    def __init__(self) -> None:
        self._kernel = load_library().linear
        self._kernel.argtypes = [c_void_p] * 6 + [c_float] + [c_int] * 6
        self._scratch = torch.empty(0, dtype=torch.float32)
        self._has_amx = torch.cpu._init_amx()  # Linux lets a process use the matrix unit only once it has asked

    def __call__(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        num_tokens, num_inputs = inputs.shape
        if num_tokens > MAX_TOKENS:
            return linear_twin.linear(inputs, weight, bias, norm, gated, residual)
        if self._scratch.numel() < (size := (num_tokens + AMX_TOKENS) * num_inputs):
            self._scratch = self._scratch.new_empty(size)
        inputs = inputs.contiguous()
        num_outputs = weight.shape[0] // (2 if gated else 1)
        outputs = inputs.new_empty(num_tokens, num_outputs) if residual is None else residual
        gains, eps = norm or (None, 0)
        addresses = map(address, (inputs, weight, bias, gains, self._scratch, outputs))
        self._kernel(*addresses, eps, num_tokens, num_inputs, num_outputs, gated, residual is not None, self._has_amx)
        return outputs
