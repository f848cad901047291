"""Weight updates and the profiler against the real runner: under CUDA graphs on a GPU, and eagerly on the CPU."""

import gzip
import json
from pathlib import Path

import pytest
import safetensors.torch

from fake_runner import fake_model
from logit_rig import LogitRig, transformers_logits, worst_error
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions
from splitserve.protocol.calls import StartProfile
from splitserve.runner.live_weights import LiveWeights
from splitserve.runner.profiler import TorchProfiler
from tiny_models import distinct_ids, write_tiny_model

PROMPTS = [distinct_ids(40), distinct_ids(3, start=1)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Qwen3's head norms are reached through operands that were made with the model, and tied heads share memory."""
    return [
        write_tiny_model(tmp_path_factory.mktemp("weights"), "qwen3", seed, tie_word_embeddings=True) for seed in (0, 1)
    ]


@pytest.fixture(scope="module")
def rig(device, checkpoints):
    return LogitRig(checkpoints[0], device=device, max_total_tokens=1024, chunked_prefill_size=64)


def test_steps_use_new_weights_as_soon_as_they_are_installed(rig, device, checkpoints):
    def error_against(model_path):
        rig.scheduler.cache.flush()
        num_graph_steps = rig.scheduler.counters.num_graph_steps
        answers = rig.generate(PROMPTS, 8)
        assert (rig.scheduler.counters.num_graph_steps >= num_graph_steps + 7) == (device == "cuda")
        expected = transformers_logits(model_path, PROMPTS, answers, device=device)
        return worst_error([answer.logits for answer in answers], expected)

    old, new = checkpoints
    options = ModelOptions(model_path=old)
    weights = LiveWeights(rig.runner.forward.model, Checkpoint.fetch(options), options, kv_layout=[])
    install = weights.stage_from_disk(new)
    assert error_against(old) < 1e-3
    install(fake_model())
    assert error_against(new) < 1e-3
    file = Path(old, "model.safetensors")
    weights.stage_upload(file)(fake_model())
    assert error_against(old) < 1e-3
    name = "model.layers.1.self_attn.k_proj.weight"
    assert weights.read(name, 2) == safetensors.torch.load_file(file)[name][:2].tolist()


def test_a_trace_has_stacks_shapes_and_the_devices_kernels(rig, device, tmp_path):
    settings = StartProfile(
        output_dir=None,
        name="",
        num_skipped_steps=0,
        num_steps=1,
        activities=["CPU", "GPU"],
        with_stack=True,
        record_shapes=True,
    )
    profiler = TorchProfiler(rig.device)
    profiler.start(settings)
    rig.generate(PROMPTS, 4)
    profiler.stop(tmp_path / "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert any("model_runner.py" in event.get("name", "") for event in events)
    assert any(event.get("args", {}).get("Input Dims") for event in events)
    kernels = {event["name"] for event in events if event.get("cat") == "kernel"}
    assert any("attention" in name or "attend" in name for name in kernels) == (device == "cuda"), kernels
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json.gz"]
