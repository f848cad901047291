import pytest
import torch

from splitserve.errors import StartupError
from splitserve.layers.cuts import INPUTS, Cut
from splitserve_kernels.quantized import FP8, Quantized
from splitserve_kernels.quantized_linear_twin import dequantize


def matrix_of(kind, group_size):
    torch.manual_seed(0)
    codes, num_groups = torch.randint(-8, 8, (6, 330)), -(-330 // group_size)
    scales, offsets = torch.rand(2, 6, num_groups)
    if kind == "fp8":
        return Quantized.pack(codes.to(FP8), 8, scales, None, group_size)
    return Quantized.pack(codes, kind, scales, offsets, group_size)


@pytest.mark.parametrize("kind", [4, 8, "fp8"])
@pytest.mark.parametrize(
    ("group_size", "span"), [(128, range(96)), (128, range(96, 330)), (64, range(128, 256)), (330, range(7, 200))]
)
def test_some_inputs_of_a_quantized_matrix_keep_their_values(kind, group_size, span):
    whole = matrix_of(kind, group_size)
    part = Cut((6, 330), INPUTS, (span,)).take(whole)
    assert torch.equal(dequantize(part, torch.float32), dequantize(whole, torch.float32)[:, span.start : span.stop])


def test_a_cut_within_a_run_is_refused():
    with pytest.raises(StartupError, match="groups of 128 cannot be cut at channel 48; choose another --tp-size"):
        Cut((6, 330), INPUTS, (range(48, 96),)).take(matrix_of(4, 128))
