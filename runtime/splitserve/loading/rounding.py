"""Quantizes one matrix of an unquantized checkpoint."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.loading.quantization import Recipe
from splitserve.quiet import quiet_import
from splitserve_kernels.quantized import Quantized
from splitserve_kernels.quantized_linear_twin import round_rows


def bits_per_weight(recipe: Recipe) -> float:
    """Scales included, as far as they matter."""
    method, _, group_size = recipe.name.partition("-")
    return 4 + 32 / int(group_size) if method == "int4wo" else 8


def quantize(weight: Tensor, recipe: Recipe) -> Quantized:
    method, _, grouping = recipe.name.partition("-")
    if method == "int4wo":
        return _int4(weight, int(grouping))
    if method == "int8wo":
        rounded = _by_torchao(weight, _torchao().Int8WeightOnlyConfig(set_inductor_config=False))
        return Quantized.pack(rounded.qdata, 8, rounded.scale.float())
    codes, scales = round_rows(weight.view(1, -1) if grouping == "per_tensor" else weight)
    packed = Quantized.pack(codes.view(weight.shape), 8, scales.expand(len(weight), 1))
    return dataclasses.replace(packed, rounds_inputs=method == "fp8dq")


def _int4(weight: Tensor, group_size: int) -> Quantized:
    torchao, num_inputs = _torchao(), weight.shape[1]
    int4 = torch.int4  # type: ignore[attr-defined]
    config = torchao.IntxWeightOnlyConfig(int4, torchao.PerGroup(group_size), torchao.MappingType.ASYMMETRIC)
    # A group's range always takes in zero, so zeros fill up the last group without changing it.
    rounded = _by_torchao(functional.pad(weight, (0, -num_inputs % group_size)), config)
    return Quantized.pack(
        rounded.qdata[:, :num_inputs], 4, rounded.scale, -rounded.zero_point * rounded.scale, group_size
    )


def _by_torchao(weight: Tensor, config: Any) -> Any:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    _torchao().quantize_(layer, config)
    return layer.weight


@functools.cache
def _torchao() -> Any:
    """It takes seconds to import."""
    with quiet_import():
        import torchao.quantization
    return torchao.quantization
