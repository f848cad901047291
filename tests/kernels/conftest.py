"""With a GPU these tests run the kernels on it. Without one they run them in Triton's interpreter."""

import pytest
import torch

from kernel_cases import DEVICE


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and DEVICE == "cpu":
        pytest.skip("the interpreter's bfloat16 products are wrong")
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def fresh_random_inputs():
    print("seed", torch.seed())
