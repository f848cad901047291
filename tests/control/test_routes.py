"""The control routes, through two routers over a prefill and a decode worker."""

import contextlib
import json
import socket

import pytest

from fake_service import ENDLESS, ask, body_of, ending_of, expected, fake_worker, post
from servers import Server, wait_until

PROMPT = [index % 50 for index in range(30)]
LONG_PROMPT = [index % 47 for index in range(3000)]


def slow_down(server, sleep_s=0.1):
    assert post(server, "/slow_down", forward_sleep_time=sleep_s) is None


def begin_stream(server, num_tokens=ENDLESS, **fields):
    events = server.stream("/generate", body_of(PROMPT, num_tokens, **fields))
    next(events)
    return events


def last(events):
    return list(events)[-1]


def used_tokens(worker):
    return worker.load()["num_used_tokens"]


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("stage", ["waiting", "in transfer", "decoding"])
def test_an_abort_through_one_router_reaches_anothers_request(service, background, stage, is_streaming):
    slow_down(service.router)
    if stage == "waiting":
        post(service.router, "/pause_generation", mode="in_place")
    prompt, router = LONG_PROMPT if stage == "in transfer" else PROMPT, service.other_router
    if is_streaming:
        reply = background(last, router.stream("/generate", body_of(prompt, 1000, rid="job")))
    else:
        reply = background(ask, router, prompt, 1000, rid="job")
    match stage:
        case "waiting":
            service.wait_for_load(service.decode, 1)
        case "in transfer":
            wait_until(lambda: used_tokens(service.prefill) >= len(prompt), "the prompt is being computed")
        case "decoding":
            wait_until(lambda: used_tokens(service.decode) and not used_tokens(service.prefill), "decode has it")
    post(service.router, "/abort_request", rid="job")
    assert ending_of(reply.result()) == "abort"
    # The same id is free at once: no late copy of the order hits its next request.
    post(service.router, "/continue_generation")
    assert ask(router, PROMPT, 2, rid="job")["output_ids"] == expected(PROMPT, 2)


def test_a_pause_gives_an_unstreamed_answer_all_the_tokens_that_it_has(service, background):
    slow_down(service.router)
    unstreamed = background(ask, service.other_router, PROMPT, ENDLESS)
    wait_until(lambda: used_tokens(service.decode) >= len(PROMPT) + 14, "it has some tokens")
    post(service.router, "/pause_generation")
    token_ids = unstreamed.result()["output_ids"]
    assert len(token_ids) > 1
    assert token_ids == expected(PROMPT, len(token_ids))


def test_abort_all_at_a_worker_spares_what_other_workers_answer(service):
    slow_down(service.router)
    routed, direct = begin_stream(service.router), begin_stream(service.prefill)
    post(service.prefill, "/abort_request", abort_all=True)
    assert ending_of(last(direct)) == "abort"
    assert not any(next(routed)["meta_info"]["finish_reason"] for _ in range(10))
    post(service.decode, "/abort_request", abort_all=True)
    assert ending_of(last(routed)) == "abort"


def test_a_request_that_is_held_for_its_first_worker_can_be_aborted(tmp_path, background):
    (tmp_path / "service.json").write_text('{"workers": []}')
    bodies = {
        "/generate": body_of(PROMPT, 5, n=2, return_logprob=True),
        "/v1/completions": {"prompt": "a", "logprobs": 1, "echo": True},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
    }
    with Server.router("--service-file", tmp_path / "service.json") as router:
        spared = background(ask, router, PROMPT, 5, rid="other")
        replies = [background(post, router, path, **body, rid="job") for path, body in bodies.items()]
        streams = [background(list, router.stream(path, body | {"rid": "job"})) for path, body in bodies.items()]
        wait_until(lambda: router.metric("splitserve:held_requests") == 7, "all are held")
        post(router, "/abort_request", rid="job")
        native, *others = (reply.result() for reply in replies)
        assert [(each["meta_info"]["id"], ending_of(each)) for each in native] == [
            ("job_0", "abort"),
            ("job_1", "abort"),
        ]
        assert [reply["choices"][0]["finish_reason"] for reply in others] == ["abort"] * 2
        assert all('"abort"' in json.dumps(stream.result()[-1]) for stream in streams)
        assert router.metric("splitserve:held_requests") == 1
        post(router, "/abort_request", abort_all=True)
        assert ending_of(spared.result()) == "abort"


def test_clients_that_hang_up_at_any_stage_leave_nothing_behind(service):
    slow_down(service.router, 0.01)
    with contextlib.ExitStack() as connections:
        for index in range(60):
            prompt = [index % 50, index // 50, *LONG_PROMPT[:598]]
            body = json.dumps(body_of(prompt, 2000, stream=index % 2 == 1)).encode()
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", service.router.port)))
            connection.sendall(
                b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
        wait_until(lambda: 0 < service.prefill.workers()[0]["running"] < 60, "some decode, while others wait")
    for worker in (service.prefill, service.decode):
        service.wait_for_load(worker, 0)
        wait_until(lambda worker=worker: used_tokens(worker) == 0, "the pool is free")
    slow_down(service.router, None)
    prompts = [[first, *LONG_PROMPT[:1849]] for first in range(4)]  # together 90% of the pool
    assert [reply["meta_info"]["num_retractions"] for reply in ask(service.router, prompts, 2)] == [0] * 4


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_holds_old_and_new_requests_and_changes_no_answer(service, background, mode):
    slow_down(service.router)
    decoding = begin_stream(service.router, 300)
    in_transfer = background(ask, service.router, LONG_PROMPT[:900], 3)
    wait_until(lambda: used_tokens(service.prefill) >= 900, "the long prompt is being computed")
    assert post(service.other_router, "/pause_generation", mode=mode)["status"] == "ok"
    slow_down(service.router, 0)
    new = background(ask, service.router, PROMPT[:9], 3)
    service.wait_for_load(service.decode, 3)
    assert {server.http.get("/health").status_code for server in service.servers} == {200}
    post(service.router, "/flush_cache", 200 if mode == "retract" else 400)
    assert (new.done(), in_transfer.done()) == (False, False)
    post(service.router, "/continue_generation")
    reply = last(decoding)
    assert (reply["output_ids"], reply["meta_info"]["num_retractions"]) == (expected(PROMPT, 300), mode == "retract")
    assert in_transfer.result()["output_ids"] == expected(LONG_PROMPT[:900], 3)
    assert (new.result()["output_ids"], new.result()["meta_info"]["cached_tokens"]) == (expected(PROMPT[:9], 3), 9)


def test_a_plain_pause_aborts_every_routers_requests(service):
    slow_down(service.router)
    streams = [begin_stream(server) for server in (service.router, service.other_router, service.decode)]
    assert service.router.http.post("/pause_generation").status_code == 200
    post(service.router, "/flush_cache")
    assert [ending_of(last(stream)) for stream in streams] == ["abort"] * 3


def test_a_flush_names_the_busy_engine_and_can_wait_for_it(service, background):
    slow_down(service.router)
    stream = begin_stream(service.decode, 100)
    assert "decode rank 0: the engine has requests" in post(service.router, "/flush_cache", 400)
    flushed = background(service.router.http.get, "/flush_cache?timeout=100")
    slow_down(service.router, -1)
    assert last(stream)["output_ids"] == expected(PROMPT, 100)
    assert flushed.result().text.startswith("Cache flushed.")
    assert ask(service.decode, PROMPT, 1)["meta_info"]["cached_tokens"] == 0


def test_clearing_a_slow_down_ends_the_sleep_that_is_under_way(service, background):
    slow_down(service.router, 240)
    reply = background(ask, service.decode, PROMPT, 3)
    wait_until(lambda: used_tokens(service.decode), "its first step is planned")
    assert not reply.done()
    assert service.router.http.get("/slow_down").status_code == 200
    assert reply.result()["output_ids"] == expected(PROMPT, 3)


def test_health_fails_while_a_step_is_stuck_but_not_while_paused(tmp_path, background):
    with fake_worker(tmp_path, "--watchdog-timeout", 2) as worker:
        (tmp_path / "gate").write_text("0")
        reply = background(ask, worker.wait_ready(), PROMPT, 3)
        wait_until(lambda: worker.http.get("/health").status_code == 503, "the watchdog has noticed")
        paused = background(post, worker, "/pause_generation", mode="in_place")
        (tmp_path / "gate").unlink()
        paused.result()
        wait_until(lambda: worker.http.get("/health").status_code == 200, "health is back")
        assert worker.http.get("/health_generate").status_code == 200
        post(worker, "/continue_generation")
        assert reply.result()["output_ids"] == expected(PROMPT, 3)


def test_each_engine_says_whether_it_took_a_setting(service):
    def answers(**settings):
        return post(service.router, "/set_internal_state", server_args=settings)

    assert answers(speculative_accept_threshold_single=1.0) == [True, True]
    for name, value in [("page_size", 8), ("speculative_accept_threshold_acc", 0.5), ("pp_max_micro_batch_size", 257)]:
        assert answers(max_micro_batch_size=1, **{name: value}) == [False, False]

    def order_of_events():
        return [event["index"] for event in service.decode.stream("/generate", body_of([[1], [2]], 20))]

    slow_down(service.router, 0.01)
    assert (order := order_of_events()) != sorted(order)
    assert answers(max_micro_batch_size=1) == [True, True]
    assert (order := order_of_events()) == sorted(order)
    assert answers(max_micro_batch_size=256) == [True, True]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/abort_request", {}, "rid"),
        ("/flush_cache", {"timeout": -1}, "timeout"),
        ("/pause_generation", {"mode": "nap"}, "mode"),
        ("/slow_down", {"forward_sleep_time": 1e9}, "forward_sleep_time"),
        ("/set_internal_state", {}, "server_args"),
        ("/set_internal_state", {"server_args": {"max_micro_batch_size": 2**70}}, "max_micro_batch_size"),
        ("/start_profile", {"activities": ["RPD"]}, "activities"),
        ("/start_profile", {"profile_by_stage": True}, "profile_by_stage"),
        ("/start_profile", {"profile_prefix": "../up"}, "profile_prefix"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "1", "load_format": "pt"}, "load_format"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]}, "pickles are never loaded"),
        ("/update_weight_version", {"new_version": ""}, "new_version"),
        ("/open_session", {}, "capacity_of_str_len"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(service, path, body, field):
    assert field in str(post(service.router, path, 400, **body))
