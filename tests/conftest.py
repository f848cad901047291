import contextlib
import gc
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import warm_start

# Tests run several processes on few cores, where idle OpenMP threads spin and slow everything down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For the processes that this one starts: fewer page faults as models load, and a cheaper malloc for Triton's compiler.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4096")

HAS_GPU = importlib.import_module("torch").cuda.is_available()  # only now, since torch reads that variable
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported, which another conftest's libraries may do

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# They go first, so that none is left to run alone at the end.
LONG_FILES = (
    "failover/test_chaos.py",
    "kernels/test_compilation.py",
    "matrix/",
    "operator/test_rollout_properties.py",
    "operator/test_up.py",
    "parallel/",
    "scheduler/test_random_traffic.py",
    "training/test_training.py",
    "vision/",
)
NURSERIES = pytest.StashKey[warm_start.Nurseries]()


@pytest.fixture(scope="session", autouse=True)
def lean_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU and importlib.util.find_spec("triton"):
            importlib.import_module("lean_interpreter").trim(patch)
        yield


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


def pytest_configure():
    """Schedules the tests and all that they start as batch work, in which a thread that wakes preempts no other.

    With more ranks than cores, gloo's thread would otherwise spin on the lock of a thread that it has just preempted.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="start every server and engine as a new interpreter")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    gc.disable()  # the imports make many objects and hardly any garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        session.config.add_cleanup(gc.unfreeze)  # or Triton would report its objects as leaked


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(LONG_FILES))


def pytest_collection_finish(session):
    if sys.platform == "linux" and not HAS_GPU and not session.config.getoption("cold_starts"):
        session.config.stash[NURSERIES] = nurseries = warm_start.Nurseries()
        session.config.add_cleanup(nurseries.close)


def pytest_runtest_setup(item):
    warm_start.use(None if item.get_closest_marker("cold_start") else item.config.stash.get(NURSERIES, None))
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
