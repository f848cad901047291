"""What a weight update does to requests and routers. The fake model's "weights" are a number."""

import json
import signal

import pytest

from fake_service import ask, body_of, ending_of, expected, fake_worker, post
from servers import Server, wait_until

PROMPT = [index % 50 for index in range(30)]


@pytest.fixture(autouse=True)
def _first_weights(service):
    update(service.router, 0)


def update(server, weights, status=200, **fields):
    return post(
        server, "/update_weights_from_disk", status, model_path=str(weights), weight_version=f"v{weights}", **fields
    )


def result_of(reply):
    return reply["output_ids"], reply["meta_info"]["weight_version"]


def begin_slow_stream(service, server, num_tokens):
    post(service.router, "/slow_down", forward_sleep_time=0.1)
    events = server.stream("/generate", body_of(PROMPT, num_tokens))
    next(events)
    return events


def test_every_server_knows_the_new_weights_when_the_update_returns(service):
    ask(service.router, PROMPT, 3)
    assert update(service.router, 1)["success"]
    assert [server.http.get("/get_weight_version").json() for server in service.servers] == [
        {"weight_version": "v1"}
    ] * 4
    reply = ask(service.other_router, PROMPT, 3)
    assert result_of(reply) == (expected(PROMPT, 3, weights=1), "v1")
    assert reply["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 0, "storage": 0, "peer": len(PROMPT)}


def test_an_answer_that_has_begun_ends_on_the_old_weights_and_all_others_get_the_new(service, background):
    begun = begin_slow_stream(service, service.other_router, 1500)
    long_prompt = [index % 47 for index in range(2400)]
    in_transfer = background(ask, service.other_router, long_prompt, 3)
    wait_until(lambda: service.prefill.load()["num_used_tokens"] >= 2400, "its prompt is being computed")
    updated = background(update, service.router, 1)
    service.prefill.wait_for_log("is changing its weights|was not handed off")
    late = background(ask, service.other_router, PROMPT[:9], 3)
    service.wait_for_load(service.decode, 3)
    assert "another update" in update(service.other_router, 2, 400)["message"]
    post(service.router, "/slow_down")
    assert result_of(list(begun)[-1]) == (expected(PROMPT, 1500), "v0")
    assert updated.result()["num_paused_requests"] >= 2
    assert result_of(in_transfer.result()) == (expected(long_prompt, 3, weights=1), "v1")
    assert result_of(late.result()) == (expected(PROMPT[:9], 3, weights=1), "v1")


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_an_answer_that_is_paused_midway_stops_the_update_on_every_engine(service, background, mode):
    begun = begin_slow_stream(service, service.router, 1500)
    post(service.router, "/pause_generation", mode=mode)
    assert "paused midway" in update(service.router, 1, 400)["message"]
    assert service.prefill.http.get("/get_weight_version").json() == {"weight_version": "v0"}
    update(service.other_router, 1, abort_all_requests=True)
    assert ending_of(list(begun)[-1]) == "abort"


def test_requests_that_came_during_a_pause_run_on_the_new_weights(service, background):
    post(service.router, "/pause_generation")
    held = background(ask, service.other_router, PROMPT, 3, return_logprob=True, logprob_start_len=0)
    service.wait_for_load(service.decode, 1)
    update(service.router, 1)
    assert not held.done()
    post(service.router, "/continue_generation")
    assert result_of(held.result()) == (expected(PROMPT, 3, weights=1), "v1")


def test_a_dump_names_the_weights_that_computed_the_answer(service, background, tmp_path):
    post(service.router, "/configure_logging", dump_requests_folder=str(tmp_path))
    post(service.router, "/pause_generation")
    held = background(ask, service.router, PROMPT, 3)
    service.wait_for_load(service.decode, 1)
    update(service.router, 1)
    post(service.router, "/continue_generation")
    held.result()
    post(service.router, "/configure_logging", dump_requests_folder="")
    record = json.loads(wait_until(lambda: "".join(path.read_text() for path in tmp_path.iterdir()), "it is dumped"))
    assert (record["output_ids"], record["weight_version"]) == (expected(PROMPT, 3, weights=1), "v1")


def test_workers_with_different_weights_are_not_paired(service):
    update(service.decode, 1)
    reply = ask(service.router, PROMPT, 3)
    assert (result_of(reply), reply["meta_info"]["cached_tokens"]) == ((expected(PROMPT, 3, weights=1), "v1"), 0)


def test_a_new_label_aborts_unless_told_not_to_and_keeps_the_cache(service):
    spared = begin_slow_stream(service, service.router, 1500)
    assert post(service.router, "/update_weight_version", new_version="a", abort_all_requests=False)["success"]
    reply = ask(service.other_router, PROMPT, 2)
    assert (result_of(reply), reply["meta_info"]["cached_tokens_details"]["device"]) == ((expected(PROMPT, 2), "a"), 28)
    assert post(service.other_router, "/update_weight_version", new_version="b")["new_version"] == "b"
    reply = list(spared)[-1]
    assert (ending_of(reply), reply["meta_info"]["weight_version"]) == ("abort", "v0")


def test_an_update_whose_router_is_killed_holds_nothing_up(service, background):
    begun = begin_slow_stream(service, service.decode, 1500)
    with Server.router("--worker-urls", service.decode.url) as doomed:
        doomed.wait_ready()
        post(service.router, "/set_internal_state", server_args={"max_micro_batch_size": 1})
        waiting = background(ask, service.decode, PROMPT[:9], 3)
        background(update, doomed, 1)
        wait_until(lambda: "Draining" in service.decode.log.rpartition("Now serving")[2], "the update drains")
        doomed.process.send_signal(signal.SIGKILL)
    post(service.router, "/slow_down")
    post(service.router, "/set_internal_state", server_args={"max_micro_batch_size": 256})
    assert result_of(waiting.result()) == (expected(PROMPT[:9], 3), "v0")
    begun.close()


def test_a_worker_may_refuse_all_updates_and_only_the_admin_key_may_ask(tmp_path):
    flags = ("--disable-weight-updates", "--weight-version", "git", "--api-key", "user", "--admin-api-key", "root")
    with fake_worker(tmp_path, *flags) as worker:
        http = worker.wait_ready().http
        http.headers["authorization"] = "Bearer user"
        paths = """update_weights_from_disk update_weights_from_tensor update_weight_version get_weights_by_name
            pause_generation continue_generation slow_down start_profile stop_profile set_internal_state
            flush_cache abort_request flush_cache%0A"""
        assert {http.post(f"/{path}").status_code for path in paths.split()} == {401}
        post(worker, "/open_session", capacity_of_str_len=1)
        assert result_of(ask(worker, PROMPT, 3)) == (expected(PROMPT, 3), "git")
        http.headers["authorization"] = "Bearer root"
        assert "--disable-weight-updates" in update(worker, 1, 400)["message"]
        assert not post(worker, "/update_weight_version", 400, new_version="other")["success"]
