import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.errors import StartupError
from splitserve.loading import fingerprint, weights
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.weights import checkpoint_views
from splitserve.options import ModelOptions, ServeOptions, from_mapping
from splitserve.runner.startup import start_runner
from tiny_models import reference_model, write_tiny_model


@pytest.fixture(autouse=True)
def own_digest_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def start(model_path, **settings):
    defaults = {"model_path": str(model_path), "device": "cpu", "max_running_requests": 2}
    options = from_mapping(ServeOptions, defaults | settings)
    return start_runner(options.model, options.runner, options.scheduler)


def weights_of(model_path, **settings):
    model, _ = Checkpoint.fetch(ModelOptions(str(model_path), **settings)).load(torch.device("cpu"))
    return checkpoint_views(model)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_sharded_checkpoint_loads_like_a_whole_one(tiny_model, tmp_path):
    reference_model(tiny_model).save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    stored = load_file(Path(tiny_model, "model.safetensors"))
    loaded = weights_of(tmp_path / "sharded")
    assert len(loaded) == len(stored)
    assert all(torch.equal(loaded[name.removeprefix("model.")], tensor) for name, tensor in stored.items())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_of_any_type_and_many_pieces_arrive_whole(folder, device, monkeypatch):
    def mix_types(tensors):
        for name, dtype in zip(tensors, itertools.cycle([torch.float16, torch.float32, torch.bfloat16])):
            tensors[name] = tensors[name].to(dtype)

    edit_weights(folder, mix_types)
    monkeypatch.setattr(weights, "PIECE_BYTES", 1000)
    model, _ = Checkpoint.fetch(ModelOptions(str(folder), dtype="bfloat16")).load(torch.device(device))
    loaded = checkpoint_views(model)
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert torch.equal(loaded[name.removeprefix("model.")].cpu(), tensor.bfloat16())


def test_a_file_that_shrinks_after_its_check_is_refused(folder, monkeypatch):
    path = folder / "model.safetensors"
    monkeypatch.setattr(weights, "check_match", lambda *_: os.truncate(path, path.stat().st_size - 1))
    with pytest.raises(StartupError, match="was cut short"):
        start(folder)


def test_dummy_weights_depend_on_the_tensors_name_alone(tmp_path):
    shallow = weights_of(write_tiny_model(tmp_path / "a", num_hidden_layers=1), load_format="dummy")
    deep = weights_of(write_tiny_model(tmp_path / "b", seed=1, num_hidden_layers=3), load_format="dummy")
    assert all(torch.equal(tensor, deep[name]) for name, tensor in shallow.items())
    assert not torch.equal(deep["layers.0.mlp.up_proj.weight"], deep["layers.1.mlp.up_proj.weight"])


def test_fingerprints_follow_content_and_not_names(tiny_model, folder):
    original = start(tiny_model).model
    assert start(folder).model.kv_fingerprint == original.kv_fingerprint

    other_pages = start(folder, page_size=8).model
    assert other_pages.model_fingerprint == original.model_fingerprint
    assert other_pages.kv_fingerprint != original.kv_fingerprint

    variants = [original, start(folder, dtype="bfloat16").model, start(folder, load_format="dummy").model]
    before = (folder / "model.safetensors").stat()
    edit_weights(folder, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(0.5))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    variants.append(start(folder).model)
    edit_json(folder / "tokenizer_config.json", padding_side="left")
    variants.append(start(folder).model)
    assert len({each.model_fingerprint for each in variants}) == len({each.kv_fingerprint for each in variants}) == 5


def test_a_digest_covers_every_chunk_and_is_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHUNK_BYTES", 1 << 20)
    files = [tmp_path / "a", tmp_path / "b"]
    for path, last_byte in zip(files, (b"a", b"b"), strict=True):
        path.write_bytes(bytes(3 << 20) + last_byte)
    digests = fingerprint.weight_file_digests(files)
    assert digests[0] != digests[1]
    monkeypatch.delattr(fingerprint, "_chunk_digest")
    assert fingerprint.weight_file_digests(files) == digests


def test_eos_ids_come_from_both_configs(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert start(folder).model.eos_token_ids == [2, 7, 9]


def test_a_config_saved_by_a_windows_editor_loads(folder):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert start(folder).model.context_length == 4096


def in_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def in_weights(edit):
    return lambda folder: edit_weights(folder, edit)


DAMAGE = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "cannot read config.json": lambda folder: (folder / "config.json").write_text("{"),
    "is not a folder": shutil.rmtree,
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "cannot read .*model.safetensors": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "TeapotForCausalLM is not supported; these are: .*Llama": in_config(architectures=["TeapotForCausalLM"]),
    "hidden_act is 'gelu' in config.json; for llama it must be 'silu'": in_config(hidden_act="gelu"),
    "config.json of .* is not valid": in_config(hidden_size="wide"),
    "do not divide": in_config(num_key_value_heads=3),
    r"gate_proj.weight is \[160, 64\], but config.json implies \[128, 64\]": in_config(intermediate_size=128),
    "layers.1.*no place": in_config(num_hidden_layers=1),
    "the weights take .* only .* are free": in_config(vocab_size=10**11),
    "lacks the tensor norm.weight": in_weights(lambda tensors: tensors.pop("model.norm.weight")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_model_that_cannot_load_says_why_in_one_line(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(StartupError, match=message) as failure:
        start(folder)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_length": 5000}, "above the model's own, 4096"),
        ({"revision": "main"}, "is a folder"),
        ({"device": "abacus"}, "finds no such device"),
        ({"attention_backend": "triton"}, "use torch_native"),
        ({"mem_fraction_static": 1e-9}, "no memory is left for KV"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        start(tiny_model, **settings)


def test_flashinfer_gives_way_to_the_default_where_it_cannot_run(tiny_model, caplog):
    start(tiny_model, attention_backend="fa3")
    assert "flashinfer needs a Hopper GPU or a later one, so the default is used" in caplog.text


@pytest.mark.hub
def test_a_hub_model_is_known_by_the_hubs_digest():
    files = Checkpoint.fetch(ModelOptions("HuggingFaceTB/SmolLM2-135M-Instruct")).weight_files
    assert fingerprint.weight_file_digests(files) == [hashlib.sha256(files[0].read_bytes()).hexdigest()]
