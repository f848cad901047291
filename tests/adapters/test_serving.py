"""Real servers on the tiny model. Every answer is held against the `peft` library."""

import contextlib
import shutil
import signal

import msgspec
import pytest

from fleet import Slot, row_of
from servers import Server, generate_body, wait_until
from splitserve import Engine
from splitserve.options.adapters import AdapterSource
from splitserve.protocol.service import ServiceState, WorkerAddress
from tiny_adapters import is_greedy_by_peft, write_adapter
from tiny_models import distinct_ids, tiny_tokenizer

FLAGS = ("--enable-lora", "--served-model-name", "tiny", "--max-loaded-loras", 3, "--max-loras-per-batch", 2)


@pytest.fixture(scope="module")
def workers(tiny_model):
    """A prefill worker and two decode workers, whose DP ranks are 0 and 1."""

    def starter(role, slot):
        return lambda *more: Server.worker(tiny_model, *FLAGS, "--replica-slot", slot, *more, role=role)

    with contextlib.ExitStack() as stack:
        yield [Slot(stack, starter(*place)) for place in (("prefill", 0), ("decode", 0), ("decode", 1))]


@pytest.fixture
def server(workers):
    server = workers[1].server.wait_ready()
    yield server
    for card in server.http.get("/v1/models").json()["data"][1:]:
        unload(server, card["id"].removeprefix("tiny:"))


def load(server, name, path, **fields):
    return server.http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **fields})


def unload(server, name):
    return server.http.post("/unload_lora_adapter", json={"lora_name": name})


def body_for(name, prompt, num_tokens=6, **fields):
    return generate_body(prompt, max_new_tokens=num_tokens, ignore_eos=True) | {"lora_path": name} | fields


def ask(server, name, prompt, **fields):
    return server.http.post("/generate", json=body_for(name, prompt, **fields))


def test_kv_follows_an_adapters_content_and_not_its_name(server, tiny_model, tmp_path):
    prompt, path = distinct_ids(256), tmp_path / "tone"
    answers = [ask(server, None, prompt).json()]
    assert is_greedy_by_peft(tiny_model, None, prompt, answers[0]["output_ids"])
    for seed in (1, 2):
        write_adapter(tiny_model, path, seed)
        assert load(server, "tone", path).json() == {
            "success": True,
            "error_message": "",
            "loaded_adapters": {"tone": str(path)},
        }
        answers.append(ask(server, "tone", prompt).json())
        assert is_greedy_by_peft(tiny_model, path, prompt, answers[-1]["output_ids"])
        assert unload(server, "tone").json()["loaded_adapters"] == {}
    assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 0, 0]
    assert len({tuple(answer["output_ids"]) for answer in answers}) == 3

    load(server, "copy", shutil.copytree(path, tmp_path / "copy"))
    assert ask(server, "copy", prompt).json()["meta_info"]["cached_tokens"] == 240


def test_unloading_returns_after_samples_aborts_and_refusals(server, tiny_model, adapters, background):
    prompt = distinct_ids(20)
    load(server, "tone", adapters["small"])
    assert len(ask(server, "tone", prompt, sampling_params={"n": 3, "max_new_tokens": 2}).json()) == 3
    assert ask(server, "tone", distinct_ids(5000)).status_code == 400
    server.http.post("/pause_generation", json={"mode": "in_place"})
    aborted, kept = (background(ask, server, "tone", prompt, rid=rid) for rid in ("aborted", "kept"))
    wait_until(lambda: server.load()["num_waiting_reqs"] == 2, "both are queued")
    server.http.post("/abort_request", json={"rid": "aborted"})
    assert aborted.result().json()["meta_info"]["finish_reason"]["type"] == "abort"

    assert unload(server, "tone").json()["success"]  # while the engine is paused, with a request that has the adapter
    refusal = ask(server, "tone", prompt)
    assert (refusal.status_code, refusal.json()["param"]) == (400, "lora_path")
    server.http.post("/continue_generation")
    assert is_greedy_by_peft(tiny_model, adapters["small"], prompt, kept.result().json()["output_ids"])
    load(server, "tone", adapters["wide"])
    assert is_greedy_by_peft(tiny_model, adapters["wide"], prompt, ask(server, "tone", prompt).json()["output_ids"])


def test_a_model_name_selects_an_adapter(server, adapters):
    def complete(**fields):
        return server.http.post("/v1/completions", json={"prompt": "ba be", "temperature": 0} | fields).json()

    load(server, "tone", adapters["wide"])
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["tiny", "tiny:tone"]
    assert server.http.get("/v1/models/tiny:tone").json()["parent"] == "tiny"
    adapted = complete(lora_path="tone")["choices"]
    assert all(complete(model=name)["choices"] == adapted for name in ("tiny:tone", "default:tone", "tone"))
    assert complete(model="llama3:8b")["choices"] == complete(model="tiny")["choices"] != adapted
    assert "no adapter is loaded as 'typo'; the loaded ones are: tone" in complete(model="tiny:typo")["message"]
    assert complete(model="tiny:tone", lora_path="other")["param"] == "lora_path"


def test_a_reply_names_the_adapter_that_gave_all_of_it(server, adapters):
    def model_of(**fields):
        return server.http.post("/v1/completions", json={"prompt": ["ba", "be"]} | fields).json()["model"]

    load(server, "tone", adapters["wide"])
    assert model_of(model="tone") == model_of(lora_path="tone") == "tiny:tone"
    assert model_of(model="toen") == model_of(lora_path=["tone", None]) == "tiny"


def test_a_load_that_cannot_be_done_says_why_and_changes_nothing(server, adapters, tmp_path):
    def refusal(reply):
        assert (reply.status_code, reply.json()["success"]) == (400, False)
        return reply.json()["error_message"]

    assert load(server, "a", adapters["small"], pinned=True).json()["success"]
    assert load(server, "a", adapters["small"], pinned=True).json()["success"]
    assert "unload it first" in refusal(load(server, "a", adapters["wide"]))
    assert "no slot for adapters that are not pinned" in refusal(load(server, "b", adapters["wide"], pinned=True))
    assert "is not a folder" in refusal(load(server, "b", tmp_path / "absent"))
    assert "lora_name" in refusal(load(server, "", adapters["wide"]))
    assert "no adapter is loaded as 'b'" in refusal(unload(server, "b"))
    for name in "bc":
        load(server, name, adapters["wide"])
    assert "--max-loaded-loras is 3" in refusal(reply := load(server, "d", adapters["wide"]))
    assert list(reply.json()["loaded_adapters"]) == ["a", "b", "c"]


def test_each_turn_of_a_session_has_its_own_adapter(server, tiny_model, adapters):
    load(server, "tone", adapters["wide"])
    session_id = server.http.post("/open_session", json={"capacity_of_str_len": 1000}).json()
    first = ask(server, None, distinct_ids(40), session_params={"id": session_id}).json()
    turn = {"id": session_id, "rid": first["meta_info"]["id"]}
    second = ask(server, "tone", [9, 8], session_params=turn).json()
    prompt = [*distinct_ids(40), *first["output_ids"], 9, 8]
    assert is_greedy_by_peft(tiny_model, adapters["wide"], prompt, second["output_ids"])


def test_the_offline_engine_loads_and_unloads(tiny_model, adapters):
    with Engine(model_path=tiny_model, device="cpu", lora_paths={"first": adapters["wide"]}) as engine:
        assert engine.load_lora_adapter("second", adapters["uneven"]).success
        settings = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}
        replies = engine.generate(["ba be"] * 3, settings, lora_path=["first", None, "second"])
        prompt = tiny_tokenizer().encode("ba be")
        for path, reply in zip((adapters["wide"], None, adapters["uneven"]), replies, strict=True):
            assert is_greedy_by_peft(tiny_model, path, prompt, reply["output_ids"])
        assert list(engine.unload_lora_adapter("first").loaded_adapters) == ["second"]
        with pytest.raises(ValueError, match="no adapter is loaded as 'first'"):
            engine.generate("ba", lora_path="first")


@pytest.fixture
def router(stack, workers, tmp_path):
    def declare(**paths):
        sources = tuple(AdapterSource(name, str(path)) for name, path in paths.items())
        state = ServiceState(workers=tuple(WorkerAddress(url=each.url) for each in workers), adapters={"": sources})
        (tmp_path / "draft").write_bytes(msgspec.json.encode(state))
        (tmp_path / "draft").replace(tmp_path / "service.json")

    declare()
    router = stack.enter_context(Server.router("--service-file", tmp_path / "service.json")).wait_for_workers(3)
    router.declare = declare
    return router


def holds(worker, name):
    return worker.server.http.get(f"/v1/models/tiny:{name}").status_code == 200


def test_requests_go_only_to_workers_that_hold_their_adapter(router, workers, tiny_model, tmp_path):
    prompt, path = distinct_ids(50, 5), write_adapter(tiny_model, tmp_path / "tone", seed=11)
    load(workers[2].server, "tone", path)
    for _ in range(3):
        reply = ask(router, "tone", prompt).json()
        assert (reply["meta_info"]["dp_rank"], reply["meta_info"]["cached_tokens_details"]["peer"]) == (1, 0)
        assert is_greedy_by_peft(tiny_model, path, prompt, reply["output_ids"])

    assert load(router, "tone", path).json()["success"]
    reply = ask(router, "tone", prompt[1:]).json()
    assert reply["meta_info"]["cached_tokens_details"]["peer"] == 49
    assert is_greedy_by_peft(tiny_model, path, prompt[1:], reply["output_ids"])
    assert unload(router, "tone").json() == {"success": True, "error_message": "", "loaded_adapters": {}}


def test_declared_adapters_change_live_and_a_stream_keeps_its_own_through_a_drain_and_a_kill(
    router, workers, tiny_model, adapters, tmp_path
):
    prompt, path = distinct_ids(50, 9), tmp_path / "tone"
    write_adapter(tiny_model, path, seed=12)
    router.declare(tone=path, other=adapters["small"])
    wait_until(lambda: all(holds(each, "other") for each in workers), "all have loaded both")
    assert "spec.model.adapters" in unload(router, "tone").json()["error_message"]
    router.http.post("/slow_down", json={"forward_sleep_time": 0.5})
    stream = router.stream("/generate", body_for("tone", prompt, 400, routed_dp_rank=0))
    next(stream)

    router.declare(tone=adapters["uneven"], broken=tmp_path / "absent")
    wait_until(lambda: "cannot be loaded" in ask(router, "broken", [1]).text, "all have tried")
    assert "'broken' cannot be loaded" in router.http.get("/report").json()["adapter_problems"][""]
    assert ask(router, "other", [1]).status_code == 400
    workers[1].server.process.send_signal(signal.SIGTERM)
    assert workers[1].server.wait_exit() == 0
    workers[2].signal(signal.SIGKILL)
    workers[0].server.http.post("/slow_down", json={"forward_sleep_time": 0})
    *_, last = stream
    assert len(last["output_ids"]) == 400
    assert is_greedy_by_peft(tiny_model, path, prompt, last["output_ids"])
    assert [router.metric(f"splitserve:{kind}_requests_total") for kind in ("moved", "resumed")] == [1, 1]
    assert is_greedy_by_peft(tiny_model, adapters["uneven"], prompt, ask(router, "tone", prompt).json()["output_ids"])

    # A restarted worker serves the base model at once, and the adapter only when it has that again.
    router.declare(tone=path)
    wait_until(lambda: ask(router, "tone", prompt).json()["output_ids"] == last["output_ids"][:6], "it is back")
    path.rename(tmp_path / "away")
    workers[1].restart().wait_for_log("Cannot load the adapter 'tone'")
    wait_until(lambda: row_of(router, workers[1])["state"] == "ready", "it has joined")

    def is_answered_by_it(name):
        """It is the only decode worker, so only its answers have KV from a peer."""
        seen.append(ask(router, name, [len(seen), *prompt]).json())
        return seen[-1]["meta_info"]["cached_tokens_details"]["peer"] > 0

    seen = []
    assert is_answered_by_it(None)
    assert not is_answered_by_it("tone")
    (tmp_path / "away").rename(path)
    wait_until(lambda: holds(workers[1], "tone"), "it has tried again")
    wait_until(lambda: is_answered_by_it("tone"), "it answers for the adapter")
    assert is_greedy_by_peft(tiny_model, path, [len(seen) - 1, *prompt], seen[-1]["output_ids"])
