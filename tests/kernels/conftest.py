"""With a GPU these tests run the kernels on it. Without one they run them in Triton's interpreter."""

import importlib.util

import pytest
import torch

from kernel_cases import DEVICE


@pytest.fixture(scope="module", autouse=True)
def lean_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu" and importlib.util.find_spec("triton"):
            importlib.import_module("lean_interpreter").trim(patch)
        yield


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and DEVICE == "cpu":
        pytest.skip("the interpreter's bfloat16 products are wrong")
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def fresh_random_inputs():
    print("seed", torch.seed())
