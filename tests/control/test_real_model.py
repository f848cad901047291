"""Control of a real model: weights against transformers, traces, health under load, and what its ports refuse."""

import asyncio
import contextlib
import gzip
import json
import random
import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch

import splitserve
from fake_service import post
from servers import PATIENCE_S, Server, generate_body, listening_addresses, wait_until
from tiny_models import distinct_ids, reference_greedy, reference_model, tiny_tokenizer, write_tiny_model

PROMPT = distinct_ids(512)
V_PROJ = "model.layers.0.self_attn.v_proj.weight"
INERT_PICKLE = b"cno_such_mod_x\nname\n."


def tensors_of(model_path):
    return safetensors.torch.load_file(f"{model_path}/model.safetensors")


def variant(model_path, folder, changes):
    shutil.copytree(model_path, folder)
    tensors = {name: tensor for name, tensor in (tensors_of(model_path) | changes).items() if tensor is not None}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def halved(tiny_model, tmp_path_factory):
    return variant(tiny_model, tmp_path_factory.mktemp("halved") / "m", {V_PROJ: tensors_of(tiny_model)[V_PROJ] / 2})


@pytest.fixture(scope="module")
def shared_server(tiny_model):
    with Server.worker(tiny_model, "--weight-version", "first") as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared_server, tiny_model):
    post(shared_server, "/update_weights_from_disk", model_path=tiny_model, weight_version="first")
    return shared_server


def assert_serves(server, model_path, version):
    """Returns the number of cached tokens."""
    reply = post(server, "/generate", **generate_body(PROMPT, max_new_tokens=6, ignore_eos=True), return_logprob=True)
    with torch.inference_mode():
        logits = reference_model(model_path)(torch.tensor([PROMPT + reply["output_ids"][:-1]])).logits[0, -6:]
    logprobs, token_ids = logits.log_softmax(1).max(1)
    assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (token_ids.tolist(), version)
    served = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
    assert served == pytest.approx(logprobs.tolist(), abs=1e-3)
    return reply["meta_info"]["cached_tokens"]


def upload(server, data, query=""):
    return server.http.post(f"/update_weights_from_tensor{query}", content=data)


def test_a_sample_that_an_update_holds_back_has_the_prompts_logprobs_of_its_own_weights(
    server, tiny_model, halved, background
):
    prompt, fields = PROMPT[:30], {"return_logprob": True, "logprob_start_len": 0}
    post(server, "/set_internal_state", server_args={"max_micro_batch_size": 1})
    post(server, "/slow_down", forward_sleep_time=0.2)
    body = generate_body(prompt, max_new_tokens=600, ignore_eos=True, n=2)
    replies = background(post, server, "/generate", **body, **fields)
    wait_until(lambda: server.load()["num_used_tokens"] > 48, "the first answer has begun")
    updated = background(post, server, "/update_weights_from_disk", model_path=halved, weight_version="second")
    wait_until(lambda: "Draining" in server.log.rpartition("Now serving")[2], "the update drains")
    post(server, "/slow_down")
    updated.result()
    post(server, "/set_internal_state", server_args={"max_micro_batch_size": 256})
    for reply, model_path, version in zip(replies.result(), (tiny_model, halved), ("first", "second"), strict=True):
        with torch.inference_mode():
            rows = reference_model(model_path)(torch.tensor([prompt])).logits[0].log_softmax(1)
        served = [logprob for logprob, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]
        assert served == pytest.approx(rows[range(29), prompt[1:]].tolist(), abs=1e-3)
        assert (reply["meta_info"]["weight_version"], len(reply["output_ids"])) == (version, 600)


@pytest.mark.parametrize("source", ["disk", "tensors"])
def test_no_kv_of_the_old_weights_outlives_an_update(server, tiny_model, halved, source):
    assert [assert_serves(server, tiny_model, "first") for _ in range(2)] == [0, 496]
    if source == "disk":
        post(server, "/update_weights_from_disk", model_path=halved, weight_version="second")
    else:
        data = safetensors.torch.save({V_PROJ: tensors_of(halved)[V_PROJ]})
        assert upload(server, data, "?weight_version=second").json()["success"]
    assert assert_serves(server, halved, "second") == 0
    assert post(server, "/get_weights_by_name", name=V_PROJ, truncate_size=2) == tensors_of(halved)[V_PROJ][:2].tolist()
    assert post(server, "/v1/completions", prompt="ba", max_tokens=1)["metadata"] == {"weight_version": "second"}


def test_a_failed_update_leaves_the_old_weights_and_their_cache(server, tiny_model, halved, tmp_path):
    norm, good = "model.norm.weight", {V_PROJ: tensors_of(halved)[V_PROJ]}
    cut_short = Path(variant(halved, tmp_path / "cut", {}), "model.safetensors")
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    folders = {
        "is not a folder": str(tmp_path / "absent"),
        "lacks the tensor norm.weight": variant(halved, tmp_path / "lacking", {norm: None}),
        "not finite": variant(halved, tmp_path / "nan", {norm: torch.full((64,), torch.nan)}),
        "cannot read": str(cut_short.parent),
        "num_layers is 1, not 2": write_tiny_model(tmp_path / "shallow", num_hidden_layers=1),
        "RoPE": write_tiny_model(tmp_path / "rope", rope_theta=500.0),
    }
    uploads = {
        "cannot read the upload as a safetensors file": INERT_PICKLE,
        "no tensor to update": safetensors.torch.save({}),
        "no tensor named 'absent'": safetensors.torch.save(good | {"absent": torch.ones(1)}),
        "norm.weight is [1]": safetensors.torch.save(good | {norm: torch.ones(1)}),
        "not floats": safetensors.torch.save(good | {norm: torch.ones(64, dtype=torch.int32)}),
        "whole model in float32": bytes(2**22),
    }
    assert_serves(server, tiny_model, "first")
    for cause, folder in folders.items():
        assert cause in post(server, "/update_weights_from_disk", 400, model_path=folder, weight_version="x")["message"]
    for cause, data in uploads.items():
        assert cause in upload(server, data).json()["message"]
    assert "no tensor named" in str(post(server, "/get_weights_by_name", 400, name="absent"))
    assert assert_serves(server, tiny_model, "first") == 496


def count_steps(trace_path):
    events = json.loads(gzip.decompress(Path(trace_path).read_bytes()))["traceEvents"]
    return sum("model_runner.py" in event.get("name", "") and "submit" in event["name"] for event in events)


def test_a_profile_records_the_steps_that_were_asked_for(server, tmp_path):
    assert "no profile is under way" in str(post(server, "/stop_profile", 500))
    assert "cannot write" in str(post(server, "/start_profile", 500, output_dir="/proc/no/such/folder"))
    assert "only CPU" in str(post(server, "/start_profile", 500, activities=["GPU"]))
    post(server, "/start_profile", output_dir=str(tmp_path), start_step="2", num_steps="3", with_stack=None)
    assert "stop it first" in str(post(server, "/start_profile", 500))
    server.generate(PROMPT[:5], max_new_tokens=9, ignore_eos=True)
    (trace,) = tmp_path.iterdir()
    assert count_steps(trace) == 3
    assert post(server, "/stop_profile").splitlines()[1:] == [str(trace)]

    post(server, "/start_profile", output_dir=str(tmp_path))
    server.generate(PROMPT[:5], max_new_tokens=4, ignore_eos=True)
    assert count_steps(server.http.post("/stop_profile").text.splitlines()[1]) == 4


def test_health_holds_under_long_prompts_and_a_huge_text(server, background):
    prompts = [distinct_ids(2000, start) for start in range(16)]
    long_prompts = background(server.generate, prompts, max_new_tokens=1)
    huge_text = background(server.http.post, "/generate", json={"text": "ba " * (2**22 // 3)})
    statuses = set()
    wait_until(lambda: statuses.add(server.http.get("/health").status_code) or long_prompts.done(), "they are done")
    assert (statuses, len(long_prompts.result()), huge_text.result().status_code) == ({200}, 16, 400)


def test_every_port_is_on_loopback_and_none_takes_a_pickle(server, tiny_model):
    listeners = listening_addresses(server.process, *server.children)
    assert [address.ip for address in listeners] == ["127.0.0.1"] * 3  # for clients, routers and peers
    for address in listeners:
        for garbage in (random.Random(0).randbytes(64), INERT_PICKLE):
            with socket.create_connection(address, PATIENCE_S) as connection, contextlib.suppress(ConnectionResetError):
                connection.sendall(garbage)
                while connection.recv(4096):
                    pass
    assert "no_such_mod_x" not in server.log
    assert_serves(server, tiny_model, "first")


def test_the_offline_engine_has_the_same_controls(tiny_model, tmp_path):
    old = write_tiny_model(tmp_path / "old", "qwen2")
    new = write_tiny_model(tmp_path / "new", "qwen2", seed=1)
    for folder in (old, new):
        settings = json.loads((path := Path(folder, "tokenizer_config.json")).read_text())
        path.write_text(json.dumps(settings | {"bos_token": "<|im_start|>"}))
    bos = tiny_tokenizer().convert_tokens_to_ids("<|im_start|>")
    params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}

    with splitserve.Engine(model_path=old, device="cpu", max_total_tokens=1024) as engine:

        def answer(prompt_ids, **fields):
            return engine.generate(input_ids=prompt_ids, sampling_params=params, **fields)["output_ids"]

        session = engine.open_session(1000)
        first = answer([bos, 5], rid="first", session_params={"id": session})
        second = answer([bos, 6], session_params={"id": session, "rid": "first"})
        assert second == reference_greedy(old, [bos, 5, *first, 6], 4)
        engine.close_session(session)
        with pytest.raises(ValueError, match="no such session"):
            answer([6], session_params={"id": session})

        # A trainer's state has both names of the tied pair.
        assert engine.update_weights_from_tensor(list(reference_model(new).state_dict().items()))[0]
        assert answer([5, 6]) == reference_greedy(new, [5, 6], 4)
        assert engine.get_weights_by_name("lm_head.weight", 1) == reference_model(new).lm_head.weight[:1].tolist()
        assert not engine.update_weights_from_disk(tiny_model)[0]

        async def update_during_a_pause():
            await engine.async_pause_generation()
            assert (await engine.async_update_weights_from_disk(old, weight_version="back")).success
            await engine.async_continue_generation()
            return await engine.async_get_weight_version()

        assert asyncio.run(update_during_a_pause()) == "back"
        engine.start_profile(output_dir=tmp_path / "traces")
        assert answer([5, 6]) == reference_greedy(old, [5, 6], 4)
        assert list(map(count_steps, engine.stop_profile())) == [4]
