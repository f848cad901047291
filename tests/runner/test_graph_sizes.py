"""Which CUDA graphs a start asks for, and what it says about them. None is captured, so no GPU is needed."""

import contextlib
import dataclasses
from types import SimpleNamespace

import pytest
import torch

from splitserve.errors import StartupError
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions, ServeOptions, from_mapping
from splitserve.options.moot import device_warnings
from splitserve.runner import graphs
from splitserve.runner.builder import RunnerBuilder
from splitserve_kernels.suite import torch_suite


@pytest.fixture(scope="module")
def plan(tiny_model):
    model, _ = Checkpoint.fetch(ModelOptions(tiny_model)).load(torch.device("cpu"))
    kernels = dataclasses.replace(torch_suite(), graphs_decode=True, graphs_prefill=True)

    def plan(**settings):
        """The batch sizes that a GPU would get graphs for, and the warnings."""
        options = from_mapping(ServeOptions, {"model": tiny_model, "max_running_requests": 24} | settings)
        builder = RunnerBuilder(model, kernels, 256, options.runner, options.scheduler)
        builder._device = torch.device("cuda")
        sizes = builder._graph_sizes()
        batch_sizes = graphs.StepGraphs(SimpleNamespace(size=size) for size in sizes).batch_sizes
        assert all(size.num_entries <= max(batch_sizes) for size in sizes), "graphs with prefills keep to the limit too"
        return batch_sizes, device_warnings(options.runner, options.parallel, "cuda", batch_sizes)

    return plan


@pytest.mark.parametrize(
    ("settings", "batch_sizes"),
    [
        ({}, [1, 2, 4, 8, 16, 24]),
        ({"cuda_graph_max_bs": 10}, [1, 2, 4, 8, 10]),
        ({"cuda_graph_max_bs": 1}, [1]),
        ({"cuda_graph_max_bs": 99}, [1, 2, 4, 8, 16, 24]),
        ({"cuda_graph_bs": [24, 3]}, [3, 24]),
        ({"cuda_graph_bs": [3], "disable_cuda_graph": True}, []),
    ],
)
def test_the_flags_choose_the_batch_sizes(plan, settings, batch_sizes):
    assert plan(**settings) == (batch_sizes, [])


@pytest.mark.parametrize("limit", ["cuda_graph_max_bs", "max_running_requests", "chunked_prefill_size"])
def test_a_size_above_a_limit_is_lowered_with_a_warning(plan, limit):
    batch_sizes, (warning,) = plan(cuda_graph_bs=[2, 20, 16], **{limit: 12})
    assert batch_sizes == [2, 12]
    assert warning.startswith("--cuda-graph-bs: 16 20 is taken as 12")
    assert f"--{limit.replace('_', '-')}" in warning


def test_a_gpu_that_captured_nothing_says_that_the_flags_had_no_effect():
    options = from_mapping(ServeOptions, {"model": "m", "cuda_graph_max_bs": 8})
    (warning,) = device_warnings(options.runner, options.parallel, "cuda", [])
    assert warning.startswith("--cuda-graph-max-bs has no effect: no CUDA graph can hold")


def test_a_failed_capture_names_its_size_its_cause_and_the_flags_to_lower(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory\nand pages of advice")

    for name in ("graph_pool_handle", "synchronize", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(graphs, "StepGraph", fail)
    with pytest.raises(StartupError) as failure:
        graphs.StepGraphs.capture(None, graphs.graph_sizes([1, 8], 0))
    assert str(failure.value) == (
        "cannot capture the CUDA graph for 8 requests: CUDA out of memory; "
        "lower --cuda-graph-max-bs or --mem-fraction-static, or pass --disable-cuda-graph"
    )
