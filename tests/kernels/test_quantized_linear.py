import dataclasses

import pytest
import torch

from kernel_cases import DEVICE, assert_close, in_float32, randn, random_norm
from quantized_cases import KINDS, random_quantized
from splitserve_kernels import linear_twin, norm_twin, quantized_linear_twin
from splitserve_kernels.linear_tiles import is_tuned_device
from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.quantized import FP8
from splitserve_kernels.quantized_linear import quantized_linear, quantized_linear_with_tiles
from splitserve_kernels.quantized_tiles import Fp8Tiles, choose_quantized_tiles


def case(kind, num_tokens, num_rows, num_inputs, dtype, extras):
    """The arguments, and the same in float32 with the values that the weight stands for."""
    weight, values = random_quantized(kind, num_rows, num_inputs, dtype, DEVICE)
    arguments = {
        "inputs": 2 * randn(num_tokens, num_inputs, dtype=dtype),
        "bias": randn(num_rows, dtype=dtype) if "bias" in extras else None,
        "norm": random_norm(num_inputs, dtype) if "norm" in extras else None,
        "gated": "gated" in extras,
        "residual": randn(num_tokens, num_rows, dtype=dtype) if "residual" in extras else None,
    }
    plain = {name: in_float32(value) for name, value in arguments.items()}
    return arguments | {"weight": weight}, plain | {"weight": values}


@pytest.mark.parametrize("extras", ["norm gated bias", "residual"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_twin_matches_the_values_that_were_packed(kind, extras, monkeypatch):
    monkeypatch.setattr(quantized_linear_twin, "BLOCK_WEIGHTS", 5000)
    arguments, plain = case(kind, 3, 70, 301, torch.float32, extras)
    assert_close(quantized_linear_twin.quantized_linear(**arguments), linear_twin.linear(**plain))


def test_the_twin_reads_every_fp8_code_as_torch_does():
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)[None, :]
    finite = codes.float().isfinite()
    assert torch.equal(quantized_linear_twin._code_values(codes)[finite], codes.float()[finite])


@pytest.mark.parametrize(
    ("tiles", "num_tokens", "extras"),
    [
        (MatvecTiles(8, 128, 1), 1, "norm gated bias"),
        (MatvecTiles(16, 4096, 4), 1, "residual"),
        (MatmulTiles(16, 64, 128, 4, 3), 19, "norm gated bias"),
        (MatmulTiles(16, 64, 64, 4, 3, num_splits=4), 3, "residual bias"),
        (None, 5, "norm gated"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_of_odd_size_matches_its_values(kind, tiles, num_tokens, extras, dtype):
    arguments, plain = case(kind, num_tokens, 70, 301, dtype, extras)
    assert_close(quantized_linear_with_tiles(tiles, **arguments), linear_twin.linear(**plain))


@pytest.mark.gpu
@pytest.mark.parametrize("extras", ["norm gated", "residual", "norm bias"])
@pytest.mark.parametrize("num_tokens", [17, 100, 250, 1500])
def test_fp8_products_match_the_twin_on_the_same_rounded_inputs(num_tokens, extras):
    arguments, plain = case("fp8 by row", num_tokens, 6160, 1056, torch.bfloat16, extras)
    arguments["weight"] = dataclasses.replace(arguments["weight"], rounds_inputs=True)
    tiles = choose_quantized_tiles(arguments["weight"], arguments["inputs"], arguments["gated"], "bias" in extras)
    assert isinstance(tiles, Fp8Tiles) == is_tuned_device()
    if norm := plain.pop("norm"):
        plain["inputs"] = norm_twin.rms_norm(plain["inputs"], norm)
    if is_tuned_device():
        codes, scales = quantized_linear_twin.round_rows(plain["inputs"])
        plain["inputs"] = codes.float() * scales
    assert_close(quantized_linear(**arguments), linear_twin.linear(**plain))


@pytest.mark.gpu
@pytest.mark.parametrize(("num_rows", "num_inputs", "extras"), [(28672, 4096, "norm gated"), (4096, 14336, "residual")])
@pytest.mark.parametrize("kind", ["fp8 by block", "int8 by row", "int8 by 16", "int4 by 128"])
def test_a_large_layer_matches_its_values_at_every_step_size(kind, num_rows, num_inputs, extras):
    for num_tokens in (1, 5, 60, 200, 700):
        arguments, plain = case(kind, num_tokens, num_rows, num_inputs, torch.bfloat16, extras)
        assert_close(quantized_linear(**arguments), linear_twin.linear(**plain))
