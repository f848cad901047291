"""Sleep and trainers' groups through routers, over fake runners whose answers change if a stale page is used."""

import contextlib
import socket

import pytest
import torch

from fake_service import ask, body_of, expected, fake_service, fake_worker, post
from servers import wait_until
from trainer import Trainer

PROMPT = list(range(3, 43))
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
JOIN, UPDATE, LEAVE = "/init_weights_update_group", "/update_weights_from_distributed", "/destroy_weights_update_group"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def shared_service(folder):
    with fake_service(folder, "--enable-memory-saver") as service:
        yield service


@pytest.fixture
def service(shared_service):
    yield shared_service
    post(shared_service.router, RESUME)
    shared_service.reset()


def released(server):
    return [state["released_memory"] for state in server.http.get("/server_info").json()["internal_states"]]


def test_an_answer_that_sleep_interrupts_and_one_that_comes_during_it_end_as_they_would_have(service, background):
    router = service.router
    post(router, "/slow_down", forward_sleep_time=0.2)
    stream = router.stream("/generate", body_of(PROMPT, 900))
    next(stream)
    assert post(router, RELEASE) is None
    post(router, "/slow_down")
    later = background(ask, service.other_router, PROMPT, 5)
    service.wait_for_load(service.decode, 2)
    for server in service.servers:
        assert {server.http.get(path).status_code for path in ("/health", "/health_generate", "/ready")} == {200}

    post(router, "/continue_generation")
    post(router, RESUME, tags=["weights"])
    assert released(service.other_router) == [["kv_cache"]] * 2
    assert "paused midway" in post(router, "/update_weights_from_disk", 400, model_path="1")["message"]
    post(router, RESUME, tags=["kv_cache", "cuda_graph"])
    assert list(stream)[-1]["output_ids"] == expected(PROMPT, 900)
    assert later.result()["output_ids"] == expected(PROMPT, 5)


def test_the_prefix_cache_outlives_only_a_release_of_the_weights(service):
    def num_cached_after(tag):
        ask(service.decode, PROMPT, 2)
        for path in (RELEASE, RELEASE, RESUME, RESUME):
            assert service.decode.http.get(path, params={"tags": tag}).status_code == 200
        reply = ask(service.decode, PROMPT, 2)
        assert reply["output_ids"] == expected(PROMPT, 2)
        return reply["meta_info"]["cached_tokens"]

    assert [num_cached_after("weights"), num_cached_after("kv_cache")] == [36, 0]


def test_no_prompt_waits_for_a_prefill_worker_that_sleeps(service):
    post(service.prefill, RELEASE)
    assert ask(service.router, PROMPT, 3)["meta_info"]["cached_tokens_details"]["peer"] == 0
    post(service.router, RESUME)
    assert ask(service.router, PROMPT[::-1], 3)["meta_info"]["cached_tokens_details"]["peer"] > 0


def test_waking_ends_no_pause(service):
    for path in ("/pause_generation", RELEASE, RESUME):
        post(service.decode, path)
    assert service.decode.http.get("/server_info").json()["internal_states"][0]["is_paused"]


def test_a_change_that_finds_no_memory_changes_nothing(service, folder):
    def refuse(path):
        (full := folder / "fake" / "full").touch()
        assert "the memory is full" in post(service.router, path, 400)["message"]
        full.unlink()

    refuse(RELEASE)
    assert ask(service.router, PROMPT, 3)["output_ids"] == expected(PROMPT, 3)
    post(service.router, RELEASE)
    refuse(RESUME)
    assert released(service.router) == [["kv_cache", "weights"]] * 2


def test_a_release_needs_its_flag_and_known_tags(service, tmp_path):
    with fake_worker(tmp_path) as worker:
        assert "--enable-memory-saver" in post(worker.wait_ready(), RELEASE, 400)["message"]
    for tag in ("cuda_graph", "kv"):
        assert "tags" in post(service.router, RELEASE, 400, tags=[tag])["message"]


def test_a_routers_engines_are_ranks_of_one_group_until_a_broadcast_fails_to_come(service, background):
    router, tensors = service.router, {"seed": torch.tensor([7.0])}
    with contextlib.closing(Trainer("service", num_engines=2)) as trainer:
        joined = background(post, router, JOIN, **trainer.invitation)
        trainer.make_group()
        assert joined.result()["success"]
        assert "already" in post(router, JOIN, 400, **trainer.invitation)["message"]

        updated = background(post, router, UPDATE, **trainer.announcement(tensors), weight_version="7")
        trainer.broadcast(tensors)
        assert updated.result()["success"]
        reply = ask(service.other_router, PROMPT, 4)
        assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (expected(PROMPT, 4, weights=7), "7")
        assert reply["meta_info"]["cached_tokens_details"]["peer"] > 0

        message = post(router, UPDATE, 400, **trainer.announcement(tensors), timeout=0.1)["message"]
        assert "seed had not come after 0.1 s" in message
        assert "in no group" in post(router, LEAVE, 400, group_name="service")["message"]
    assert ask(router, PROMPT, 4)["output_ids"] == expected(PROMPT, 4, weights=7)
    assert [len(worker.children) for worker in (service.prefill, service.decode)] == [1, 1]
    post(router, "/update_weights_from_disk", model_path="0")


def test_joining_a_trainer_that_stays_silent_ends_at_a_deadline_or_on_request(service, background):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        fields = {"master_address": "127.0.0.1", "master_port": silent.getsockname()[1], "backend": "gloo"}
        fields |= {"rank_offset": 1, "world_size": 2}
        assert "not complete after 0.1 s" in post(service.decode, JOIN, 400, **fields, timeout=0.1)["message"]
        joined = background(post, service.decode, JOIN, 400, **fields)
        wait_until(lambda: service.decode.http.post(LEAVE).is_success, "the engine has left")
        assert not joined.result()["success"]
        assert "world_size" in post(service.router, JOIN, 400, **fields)["message"]
        assert "rank_offset" in post(service.decode, JOIN, 400, **fields | {"rank_offset": 0})["message"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "in no group"),
        ({"dtypes": []}, "dtypes: has 0 entries for 1 names"),
        ({"dtypes": ["int8"]}, "'int8' is not one of"),
        ({"shapes": [[-1]]}, "shapes"),
        ({"names": ["a", "a"], "dtypes": ["float32"] * 2, "shapes": [[1]] * 2}, "twice"),
        ({"load_format": "flattened_bucket"}, "load_format"),
    ],
)
def test_a_bad_announcement_is_refused_with_its_cause(shared_service, change, cause):
    fields = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]} | change
    assert cause in post(shared_service.router, UPDATE, 400, **fields)["message"]
