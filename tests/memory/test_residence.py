"""Offloaded and released weights in this process: under CUDA graphs on a GPU, and with plain copies on the CPU."""

import json
import weakref

import pytest
import torch

from fake_runner import fake_model
from logit_rig import LogitRig, transformers_logits, worst_error
from quantized_models import start
from sleeping import BOTH
from splitserve.bench.shapes import SHAPES
from splitserve.errors import StartupError
from splitserve.layers.quantized import held_bytes
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions, RunnerOptions
from splitserve.runner import memory_saver
from splitserve.runner.live_weights import LiveWeights
from splitserve.runner.memory import GIB, Memory
from splitserve.runner.offload import choose_layers
from splitserve.runner.relocation import tensors_in
from splitserve.runner.residence import Residence
from tiny_adapters import write_adapter
from tiny_models import distinct_ids, write_tiny_model

PROMPTS = [distinct_ids(40), distinct_ids(3, start=1)]
LAYER_BYTES = 220_000  # a little less than each has in float32


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Qwen3's head norms are reached through operands too, and tied heads share memory."""
    settings = {"tie_word_embeddings": True, "num_hidden_layers": 7}
    return [write_tiny_model(tmp_path_factory.mktemp("weights"), "qwen3", seed, **settings) for seed in (0, 1)]


def rig_for(model_path, device, **settings):
    sizes = {"max_total_tokens": 256, "chunked_prefill_size": 32, "max_running_requests": 2}
    return LogitRig(model_path, device=device, **sizes | settings)


def answers_of(rig, adapter=None):
    rig.scheduler.cache.flush()
    num_graph_steps = rig.scheduler.counters.num_graph_steps
    answers = rig.generate(PROMPTS, 4, [{"adapter": rig.digests.get(adapter, "")}, {}])
    assert (rig.scheduler.counters.num_graph_steps > num_graph_steps) == (rig.device.type == "cuda")
    return answers


def logits_of(rig, adapter=None):
    return [answer.logits for answer in answers_of(rig, adapter)]


def live_weights(rig, model_path, **settings):
    options, runner = ModelOptions(model_path, **settings), getattr(rig.runner, "plain", rig.runner)
    return LiveWeights(runner.forward.model, Checkpoint.fetch(options), options, [], rig.residence.locate)


def test_offloaded_layers_give_transformers_logits_before_and_after_an_update(checkpoints, device):
    def error_against(model_path):
        answers = answers_of(rig)
        expected = transformers_logits(model_path, PROMPTS, answers, device=device)
        return worst_error([answer.logits for answer in answers], expected)

    old, new = checkpoints
    rig = rig_for(old, device, cpu_offload_gb=3 * LAYER_BYTES / GIB)
    model = rig.runner.forward.model
    addresses = [layer.mlp.down_proj.weight.data_ptr() for layer in model.layers]
    assert len(set(addresses)) == 7 - 3
    assert {tensor.device.type for tensor in tensors_in(model)} == {device}
    assert 3 / 7 > rig.residence.offloaded_bytes / held_bytes(model) > 2.5 / 7
    assert error_against(old) < 1e-3
    live_weights(rig, old).stage_from_disk(new)(fake_model())
    assert error_against(new) < 1e-3


@pytest.mark.parametrize("offload_gb", [0, 1])
def test_quantized_weights_and_adapters_outlast_a_release_and_take_an_update_during_one(
    checkpoints, device, tmp_path, offload_gb
):
    (old, new), quantization = checkpoints, {"torchao_config": "int4wo-32"}
    settings = quantization | {"lora_paths": {"a": write_adapter(old, tmp_path)}}
    plain = rig_for(old, device, **settings)
    rig = rig_for(old, device, enable_memory_saver=True, cpu_offload_gb=offload_gb, **settings)
    # Both take their first weights as an update, since a GPU's rounding at the start need not be the host's.
    plain_weights, weights = (live_weights(each, old, **quantization) for each in (plain, rig))
    for each in (plain_weights, weights):
        each.stage_from_disk(old)(fake_model())
    before = logits_of(rig, "a")
    assert worst_error(before, logits_of(plain, "a")) < 1e-4

    rig.residence.saver.release(BOTH)
    rig.residence.saver.resume(BOTH)
    assert worst_error(logits_of(rig, "a"), before) == 0

    rig.residence.saver.release(BOTH)
    for each in (plain_weights, weights):
        each.stage_from_disk(new)(fake_model())
    name = "model.layers.2.self_attn.k_proj.weight"
    assert weights.read(name, 2) == plain_weights.read(name, 2)
    rig.residence.saver.resume(BOTH)
    assert worst_error(logits_of(rig, "a"), logits_of(plain, "a")) < 1e-4


def test_nothing_keeps_the_memory_from_which_weights_have_moved(checkpoints, device):
    model, _ = Checkpoint.fetch(ModelOptions(checkpoints[0], torchao_config="int4wo-32")).load(torch.device(device))
    old_storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(model)]
    assert all(each() is not None for each in old_storages)
    Residence(RunnerOptions(enable_memory_saver=True), model.embed_tokens.weight.device).adopt(model)
    assert all(each() is None for each in old_storages)


def test_a_resume_waits_until_there_is_room_for_a_step_too(checkpoints, device, monkeypatch):
    rig = rig_for(checkpoints[0], device, enable_memory_saver=True)
    saver, before = rig.residence.saver, logits_of(rig)
    saver.release(BOTH)
    saver.resume(["weights"])
    with monkeypatch.context() as patch:
        patch.setattr(memory_saver, "device_memory", lambda device: Memory(GIB, saver.step_bytes))
        with pytest.raises(StartupError, match="resuming takes"):
            saver.resume(BOTH)
    assert saver.released == {"kv_cache"}
    saver.resume(BOTH)
    assert worst_error(logits_of(rig), before) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["Llama", "Granite"], ids=["ours", "through transformers"])
def test_offloading_changes_no_bit_of_the_logits_where_copies_take_longer_than_layers(architecture, tmp_path):
    family = {"architectures": [f"{architecture}ForCausalLM"], "model_type": architecture.lower()}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"] | family | {"num_hidden_layers": 6}))
    rigs = [rig_for(tmp_path, "cuda", load_format="dummy", context_length=256, cpu_offload_gb=gb) for gb in (0, 1)]
    plain, offloaded = (torch.cat([answer.logits for answer in rig.generate(PROMPTS, 16)]) for rig in rigs)
    assert rigs[1].residence.offloaded_bytes > GIB
    assert torch.equal(offloaded, plain)


@pytest.mark.gpu
def test_offloading_leaves_the_gpu_that_much_more_memory(tmp_path):
    def used_bytes(offload_gb):
        before = torch.cuda.memory_allocated()
        residence = Residence(RunnerOptions(cpu_offload_gb=offload_gb), torch.device("cuda", 0))
        model, _ = residence.load(Checkpoint.fetch(ModelOptions(model_path)))
        assert model.embed_tokens.weight.is_cuda
        return torch.cuda.memory_allocated() - before

    model_path = write_tiny_model(tmp_path, num_hidden_layers=8, intermediate_size=2**15)
    assert used_bytes(0) - used_bytes(0.1) > 0.09 * GIB


def test_as_few_layers_as_will_do_are_spread_through_the_model():
    assert choose_layers([10] * 12, 1) == [3, 7, 11]
    assert choose_layers([10] * 12, 20) == [2, 5, 8, 11]
    assert choose_layers([1, 10, 10, 10], 1000) == [0, 1, 2, 3]


def test_offloading_that_would_save_nothing_is_refused(tiny_model):
    with pytest.raises(StartupError, match="on the CPU, all weights are in host memory already"):
        start(tiny_model, cpu_offload_gb=1)
    with pytest.raises(StartupError, match="2 layers has none to spare"):
        rig_for(tiny_model, "cpu", cpu_offload_gb=1)
