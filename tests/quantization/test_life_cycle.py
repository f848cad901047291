"""Starting, identifying and updating a quantized model."""

import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantized_models import dequantized_by_torchao, start
from splitserve.errors import StartupError
from splitserve.layers.quantized import quantized_views, tensors_of
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions
from splitserve.runner import residence
from splitserve.runner.memory import Memory
from tiny_models import write_tiny_model

AWQ = Path(__file__).with_name("written") / "awq"
V_PROJ = "model.layers.1.self_attn.v_proj.weight"


class PeakMemory(TorchDispatchMode):
    """The most bytes that torch's operations had allocated at once."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if not operation.is_view and operation.overloadpacket is not torch.ops.aten.set_:
            plain = (each for each in tree_leaves(result) if type(each) is torch.Tensor and not each.is_meta)
            self._live.update(each.untyped_storage() for each in plain)
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._live))
        return result


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"torchao_config": "int4wo-32"}], ids=str)
def test_a_model_that_fits_only_quantized_starts(settings, tmp_path, monkeypatch):
    model_path = write_tiny_model(tmp_path, num_hidden_layers=12, vocab_size=16, max_position_embeddings=64)
    free_bytes = Checkpoint.fetch(ModelOptions(model_path)).weight_bytes() // 2
    with PeakMemory() as memory:
        Checkpoint.fetch(ModelOptions(model_path, **settings)).load(torch.device("cpu"))
    assert free_bytes / 4 < memory.peak_bytes < free_bytes

    monkeypatch.setattr(residence, "device_memory", lambda device: Memory(free_bytes, free_bytes))
    with pytest.raises(StartupError, match="the weights take"):
        start(model_path)
    assert free_bytes / 4 < start(model_path, **settings).memory.weight_bytes < free_bytes


def test_fingerprints_tell_quantizations_apart(source):
    configs = ["", "int8wo", "int4wo-32", "int4wo-64", "fp8wo", "fp8dq-per_row"]
    models = [start(source, torchao_config=config).model for config in configs]
    assert len({each.model_fingerprint for each in models}) == len({each.kv_fingerprint for each in models}) == 6
    assert start(source, quantization="fp8").model.model_fingerprint == models[-1].model_fingerprint
    assert start(source, quantization="unquant").model.model_fingerprint == models[0].model_fingerprint


def memory_of(started):
    views = quantized_views(started.runner.forward.model)
    return [tensor for name in sorted(views) for tensor in tensors_of(views[name])]


@pytest.mark.parametrize("config", ["fp8dq-per_tensor", "int4wo-64"])
def test_an_update_is_quantized_in_place_like_a_fresh_start(config, source, tmp_path):
    new = write_tiny_model(tmp_path / "new", "qwen2", seed=1, hidden_size=128, intermediate_size=192)
    running, fresh = start(source, torchao_config=config), start(new, torchao_config=config)
    places = memory_of(running)
    info = running.weights.stage_from_disk(new)(running.model)
    assert info.model_fingerprint == fresh.model.model_fingerprint
    assert all(torch.equal(mine.float(), theirs.float()) for mine, theirs in zip(places, memory_of(fresh), strict=True))

    save_file({V_PROJ: load_file(Path(source, "model.safetensors"))[V_PROJ]}, tmp_path / "upload")
    assert running.weights.stage_upload(tmp_path / "upload")(info).model_fingerprint != info.model_fingerprint
    expected = load_file(Path(dequantized_by_torchao(source, tmp_path / "copy", config), "model.safetensors"))
    torch.testing.assert_close(torch.tensor(running.weights.read(V_PROJ, 3)), expected[V_PROJ][:3])


def test_quantized_checkpoints_neither_take_updates_nor_serve_as_one(source, tmp_path):
    weights = start(AWQ).weights
    for stage, what in ((weights.stage_from_disk, str(AWQ)), (weights.stage_upload, tmp_path / "upload")):
        with pytest.raises(StartupError, match="in the awq format, and cannot change while running"):
            stage(what)
    with pytest.raises(StartupError, match="an update must come as unquantized weights"):
        start(source).weights.stage_from_disk(str(AWQ))
