import pytest
import torch

from kernel_cases import assert_close, in_float32, linear_operands, randn, random_norm
from splitserve_kernels import activation, activation_twin, linear_twin, norm, norm_twin
from splitserve_kernels.linear import linear, linear_with_tiles
from splitserve_kernels.linear_tiles import tuned_table
from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.narrow_matmul import NarrowTiles


def twin_result(arguments):
    return linear_twin.linear(**{name: in_float32(value) for name, value in arguments.items()})


@pytest.mark.parametrize("width", [64, 577, 4096])
def test_norm_matches_its_twin(width, dtype):
    inputs, gains = 3 * randn(5, width, dtype=dtype), random_norm(width, dtype)
    assert_close(norm.rms_norm(inputs, gains), norm_twin.rms_norm(in_float32(inputs), in_float32(gains)))


@pytest.mark.parametrize("width", [33, 2500])
def test_activation_matches_its_twin(width, dtype):
    inputs = 3 * randn(3, 2 * width, dtype=dtype)
    assert_close(activation.gated_activation(inputs), activation_twin.gated_activation(in_float32(inputs)))


@pytest.mark.parametrize("extras", ["", "norm bias", "norm gated", "gated bias", "residual", "residual bias"])
@pytest.mark.parametrize(
    ("tiles", "num_tokens"),
    [
        (MatvecTiles(4, 128, 4), 1),
        (MatvecTiles(1, 1024, 4), 1),
        (NarrowTiles(4, 8, 128, 2), 3),
        (NarrowTiles(8, 32, 512, 4), 7),
        (None, 5),
    ],
    ids=str,
)
def test_linear_of_odd_size_matches_its_twin(tiles, num_tokens, extras, dtype):
    arguments = linear_operands(num_tokens, 70, 301, dtype, extras)
    expected = twin_result(arguments)
    assert_close(linear_with_tiles(tiles, **arguments), expected)


@pytest.mark.parametrize("extras", ["", "norm gated", "residual", "bias"])
@pytest.mark.parametrize(
    ("tiles", "num_tokens"),
    [
        (MatmulTiles(16, 32, 64, 4, 3), 3),
        (MatmulTiles(16, 64, 128, 4, 2, persistent=True), 300),
        (MatmulTiles(16, 64, 128, 4, 1, num_splits=2), 19),
        (MatmulTiles(32, 128, 64, 8, 3, num_splits=3), 5),
    ],
    ids=str,
)
def test_tiled_product_matches_its_twin(tiles, num_tokens, extras, dtype):
    if dtype == torch.float32:
        pytest.skip("float32 goes to cuBLAS")
    arguments = linear_operands(num_tokens, 144, 200, dtype, extras)
    expected = twin_result(arguments)
    assert_close(linear_with_tiles(tiles, **arguments), expected)


@pytest.mark.parametrize("extras", ["norm gated", "residual bias"])
def test_the_twin_matches_itself_where_the_cpu_widens_bfloat16(extras, monkeypatch):
    monkeypatch.setattr(linear_twin, "_is_emulated_on_cpu", lambda dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(linear_twin, "WIDENED_BLOCK_WEIGHTS", 5000)
    with monkeypatch.context() as patch:
        patch.setattr("kernel_cases.DEVICE", "cpu")
        arguments = linear_operands(9, 70, 301, torch.bfloat16, extras)
    expected = twin_result(arguments)
    assert_close(linear_twin.linear(**arguments), expected)


def test_the_twin_matches_itself_without_onednn_and_turns_it_back_on(monkeypatch):
    monkeypatch.setattr(linear_twin, "_has_x86_bfloat16", lambda dtype: dtype == torch.bfloat16)
    monkeypatch.setattr("kernel_cases.DEVICE", "cpu")
    arguments = linear_operands(2, 70, 301, torch.bfloat16, "residual bias")
    expected = twin_result(arguments)
    assert_close(linear_twin.linear(**arguments), expected)
    assert torch.backends.mkldnn.enabled


@pytest.mark.gpu
@pytest.mark.parametrize("shape", tuned_table(), ids=lambda shape: shape.name)
def test_every_tuned_choice_matches_the_twin(shape):
    extras = "norm gated" if shape.gated else "norm" if shape.num_rows > shape.num_inputs else "residual"
    for limit in tuned_table()[shape]:
        for num_tokens in {limit, max(1, limit - 3)}:
            arguments = linear_operands(num_tokens, shape.num_rows, shape.num_inputs, torch.bfloat16, extras)
            expected = twin_result(arguments)
            assert_close(linear(**arguments), expected)
