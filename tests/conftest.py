import contextlib
import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

# Tests run several processes on few cores, where idle OpenMP threads spin and slow everything down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

HAS_GPU = importlib.import_module("torch").cuda.is_available()  # only now, since torch reads that variable
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported, which another conftest's libraries may do

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama in float32, with a tokenizer and a chat template."""
    from tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def real_model():
    """The folder of a real chat model. Mark its tests with `hub`."""
    from huggingface_hub import snapshot_download

    return snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def background():
    """Runs a call that blocks, while the test plays the other side."""
    executor = ThreadPoolExecutor(16)
    yield executor.submit
    executor.shutdown(wait=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
