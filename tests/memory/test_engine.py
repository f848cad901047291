"""A real engine: the memory that it gives back, and a trainer's weights against transformers."""

import contextlib

import psutil
import pytest
import torch
from safetensors.torch import load_file

import splitserve
from quantized_models import with_weights
from servers import wait_until
from tiny_models import distinct_ids, reference_greedy, write_tiny_model
from trainer import Trainer

MIB = 2**20
PROMPT = distinct_ids(80)
NUM_TOKENS = 2048
# Nearly all weights are in the embedding, and a token has 16 KiB of KV, so that both are large and a step is cheap.
SIZES = {"vocab_size": 2**17, "head_dim": 256, "num_key_value_heads": 4}
WEIGHT_BYTES, KV_BYTES = 64 * MIB, 32 * MIB

pytestmark = pytest.mark.cold_start  # the engine is looked for among the children of this process


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wide"), **SIZES)


@pytest.fixture(scope="module")
def engine(model_path, device):
    options = {"max_total_tokens": NUM_TOKENS, "max_running_requests": 4, "chunked_prefill_size": 256}
    options |= {"enable_memory_saver": True, "enable_hierarchical_cache": True, "skip_tokenizer_init": True}
    with splitserve.Engine(model_path=model_path, device=device, **options) as engine:
        yield engine


def ask(engine, prompt=PROMPT, num_tokens=4):
    sampling = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    return engine.generate(input_ids=prompt, sampling_params=sampling)


def fingerprints(engine):
    model = engine._frontend.pool.links[0].info.model
    return {model.model_fingerprint, model.kv_fingerprint}


def used_bytes(device):
    if device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return total_bytes - free_bytes
    children = [child for child in psutil.Process().children() if "splitserve.engine.main" in child.cmdline()]
    return max(children, key=psutil.Process.create_time).memory_info().rss


def test_each_tag_gives_its_memory_back_and_the_answers_stay_the_same(engine, model_path, device):
    ask(engine, [distinct_ids(127, start) for start in range(1, NUM_TOKENS // 128 + 1)], 1)  # which uses every page
    assert ask(engine)["output_ids"] == reference_greedy(model_path, PROMPT, 4)
    engine.release_memory_occupation(["weights"])  # after which the tiers are at rest, and take no more memory
    engine.resume_memory_occupation()
    for tag, num_bytes in (("kv_cache", KV_BYTES), ("weights", WEIGHT_BYTES)):
        before = used_bytes(device)
        engine.release_memory_occupation([tag])
        assert before - used_bytes(device) > 0.8 * num_bytes
    engine.resume_memory_occupation()
    reply = ask(engine)
    assert reply["output_ids"] == reference_greedy(model_path, PROMPT, 4)
    assert reply["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 64, "storage": 0, "peer": 0}


def test_a_trainer_replaces_weights_whether_or_not_they_are_released(engine, model_path, device, tmp_path, background):
    def update(tensors, **changes):
        outcome = background(engine.update_weights_from_distributed, **trainer.announcement(tensors) | changes)
        trainer.broadcast({name: each.to(trainer_device) for name, each in tensors.items()})
        return outcome.result()

    has_nccl = device == "cuda" and torch.cuda.device_count() > 1
    trainer_device, stored = "cuda:1" if has_nccl else "cpu", load_file(f"{model_path}/model.safetensors")
    old = {name: stored[name] for name in ("model.norm.weight", "model.layers.0.self_attn.v_proj.weight")}
    new = {
        name: -each.to(dtype) for (name, each), dtype in zip(old.items(), (torch.bfloat16, torch.float64), strict=True)
    }
    new_path = with_weights(model_path, tmp_path / "new", {name: each.float() for name, each in new.items()})
    with contextlib.closing(Trainer(device, 1, "nccl" if has_nccl else "gloo")) as trainer:
        joined = background(engine.init_weights_update_group, **trainer.invitation)
        trainer.make_group()
        assert joined.result()[0]
        ask(engine)
        before = fingerprints(engine)

        success, message = update({"model.absent.weight": torch.ones(3)})
        assert (success, fingerprints(engine)) == (False, before)
        assert "no tensor named 'model.absent.weight'" in message

        assert update(new)[0]
        reply = ask(engine)
        assert reply["output_ids"] == reference_greedy(new_path, PROMPT, 4) != reference_greedy(model_path, PROMPT, 4)
        assert reply["meta_info"]["cached_tokens"] == 0
        assert len(fingerprints(engine) - before) == 2

        engine.release_memory_occupation()
        assert update(old)[0]
        assert engine.get_weights_by_name("model.norm.weight", 3) == old["model.norm.weight"][:3].tolist()
        engine.resume_memory_occupation()
        assert ask(engine)["output_ids"] == reference_greedy(model_path, PROMPT, 4)

        if not has_nccl:  # with which a wrong size is undefined
            assert "not finite" in update({"model.norm.weight": torch.ones(32)}, shapes=[[64]])[1]
            with contextlib.suppress(RuntimeError):  # the trainer may notice that its peer has gone
                update({"model.norm.weight": torch.ones(4096)}, shapes=[[64]])
            wait_until(lambda: engine.update_weights_from_tensor(old)[0], "the update has ended")
        assert engine.destroy_weights_update_group(device)[0] == has_nccl
    assert ask(engine)["output_ids"] == reference_greedy(model_path, PROMPT, 4)
