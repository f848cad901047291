"""Options that change a model or its sampling, through `splitserve.Engine` and a frontend in this process."""

import argparse
import asyncio
import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import safetensors.torch
import torch

import splitserve
from scripted_engine import ScriptedWorker
from splitserve.api.access import AccessRules
from splitserve.api.app import build_app
from splitserve.errors import StartupError
from splitserve.launch.offline_options import read_engine_options
from splitserve.launch.sites import RouterSite
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions, RouterOptions, from_mapping
from splitserve.routing.discovery import fixed_workers
from splitserve.routing.worker import Listing, WorkerSpec
from tiny_models import distinct_ids, reference_greedy

CHAT = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "ba"}]}


def copy_with(model, folder, file_name, **changes):
    shutil.copytree(model, folder)
    path = folder / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def test_an_engine_takes_overrides_a_longer_context_and_sglangs_options(tiny_model, tmp_path):
    overrides = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "max_position_embeddings": 32}
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    scaled_model = copy_with(tiny_model, tmp_path / "scaled", "config.json", rope_parameters=rope)
    server_args = {"model_path": Path(tiny_model), "device": "cpu", "page_size": None, "max_total_tokens": 64}
    with pytest.warns(UserWarning, match="--attention-backend: there is no fa4"):
        engine = splitserve.Engine(
            server_args=server_args,
            json_model_override_args=overrides,
            context_length=100,
            allow_longer_context=True,
            max_total_tokens=256,
            attention_backend="fa4",
            tp_size=1,
            weight_version="v7",
            dump_requests_folder=tmp_path / "dumps",
        )
    with engine:
        prompt = distinct_ids(60)
        reply = engine.generate(None, {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}, prompt)
        assert reply["output_ids"] == reference_greedy(scaled_model, prompt, 8)
        assert reply["output_ids"] != reference_greedy(tiny_model, prompt, 8)
        engine.generate("ba é", {"max_new_tokens": 1})
        info, model_info = engine.get_server_info(), engine.get_model_info()
    assert (info["context_length"], info["weight_version"]) == (100, "v7")
    assert (model_info["tokenizer_path"], model_info["model_type"]) == (tiny_model, "llama")
    (state,) = info["internal_states"]
    weights = safetensors.torch.load_file(Path(tiny_model) / "model.safetensors")
    assert state["memory_usage"]["weight"] * 2**30 == sum(tensor.nbytes for tensor in weights.values())
    assert state["memory_usage"]["kvcache"] * 2**30 == 256 * 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, channels
    assert state["last_gen_throughput"] > 0
    (dump,) = (tmp_path / "dumps").iterdir()
    assert [json.loads(line).get("text") for line in dump.read_text().splitlines()] == [None, "ba é"]


def test_server_args_may_be_a_dataclass_with_defaults_of_its_own_or_a_namespace():
    @dataclasses.dataclass
    class ServerArgs:
        model_path: str
        port: int = 30000
        page_size: int = 1
        dtype: str = "auto"
        unknown_here: list = dataclasses.field(default_factory=list)

    expected = read_engine_options(None, {"model": "m", "dtype": "half"})
    assert read_engine_options(ServerArgs("m", dtype="half"), {}) == expected
    assert read_engine_options(argparse.Namespace(model_path="m", dtype="float"), {"dtype": "half"}) == expected
    with pytest.raises(ValueError, match="--dcp-size: not supported"):
        read_engine_options(ServerArgs("m"), {"dcp_size": 2})


def test_overrides_keep_the_checkpoints_rope_base_and_are_part_of_its_identity(tiny_model, tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 777.0}
    model = copy_with(tiny_model, tmp_path / "model", "config.json", rope_parameters=rope)

    def fetch(**overrides):
        return Checkpoint.fetch(ModelOptions(model, json_model_override_args=json.dumps(overrides)))

    scaled = fetch(rope_scaling={"type": "linear", "factor": 2.0}).config.transformers.rope_parameters
    assert (scaled["rope_type"], scaled["rope_theta"]) == ("linear", 777)
    assert fetch(rope_theta=5.0).config.transformers.rope_parameters["rope_theta"] == 5
    assert fetch(rope_theta=5.0).load(torch.device("cpu"))[1] != fetch().load(torch.device("cpu"))[1]
    assert "no setting" not in caplog.text
    fetch(hiden_size=3)
    assert "the model has no setting 'hiden_size'" in caplog.text
    with pytest.raises(StartupError, match="with --json-model-override-args, is not valid"):
        fetch(hidden_size="wide")


def test_a_longer_context_takes_the_flag_or_sglangs_variable(tiny_model, monkeypatch):
    with pytest.raises(StartupError, match="add --allow-longer-context"):
        Checkpoint.fetch(ModelOptions(tiny_model, context_length=5000))
    monkeypatch.setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1")
    assert Checkpoint.fetch(ModelOptions(tiny_model, context_length=5000)).config.context_length == 5000


def samplings(model, calls, **frontend_options):
    """What an engine is asked to sample with, for each (path, body)."""

    async def run(engine):
        async def list_engines():
            return Listing(0, (engine.endpoint,))

        listener = SimpleNamespace(url="http://here:1", is_loopback=True, admin_key=None)
        site = RouterSite(listener, from_mapping(RouterOptions, {}), fixed_workers([]), {})
        await site.frontend.pool.add_now(WorkerSpec(engine.url, list_engines))
        app = build_app(site.frontend, site.probes, AccessRules(None, None, True), site.routes, None)
        seen = []
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://in-process") as client:
            for path, body in calls:
                response = asyncio.create_task(client.post(path, json=body))
                attempt = await asyncio.to_thread(engine.next_message)
                attempt.emit([5], "length")
                assert (await response).status_code == 200
                seen.append(attempt.request.sampling)
        await site.close()
        return seen

    with ScriptedWorker(model, options=frontend_options) as engine:
        return asyncio.run(run(engine))


def test_a_chat_takes_from_the_model_only_what_nobody_else_has_set(tiny_model, tmp_path):
    model = copy_with(tiny_model, tmp_path / "model", "generation_config.json", temperature=0.25, top_k=9, top_p=0.5)
    calls = [
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | {"temperature": 1, "top_k": None}),
        ("/v1/messages", CHAT | {"temperature": 1}),
        ("/v1/responses", {"model": "m", "input": "ba", "temperature": 1}),
        ("/v1/completions", {"prompt": "ba"}),
    ]
    seen = samplings(model, calls, preferred_sampling_params='{"top_p": 0.75}')
    expected = [(0.25, 9, 0.75), (1, 9, 0.75), (1, 9, 0.75), (1, 9, 0.75), (1, 0, 0.75)]
    assert [(each.temperature, each.top_k, each.top_p) for each in seen] == expected
    (plain,) = samplings(model, calls[:1], sampling_defaults="openai")
    assert (plain.top_k, plain.top_p) == (0, 1)


def test_a_random_seed_repeats_the_sequence_of_seeds_and_spares_a_requests_own():
    body = {"input_ids": [1]}
    calls = [("/generate", body), ("/generate", body | {"sampling_params": {"sampling_seed": 4}}), ("/generate", body)]
    first, again, other = ([each.seed for each in samplings(None, calls, random_seed=seed)] for seed in (0, 0, 1))
    assert first == again
    assert (first[1], other[1], len({*first, *other})) == (4, 4, 5)
