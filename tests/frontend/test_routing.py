"""A real router over scripted workers, which fail exactly where a test wants them to."""

import shutil
import signal
import socket

import msgspec
import pytest

from scripted_engine import ScriptedWorker
from scripted_service import take_attempt
from servers import Server, generate_body, wait_until
from splitserve.protocol.messages import Abort, CancelHandoff
from splitserve.protocol.service import ServiceState, WorkerAddress
from splitserve.routing.probation import MAX_STRIKES

PROMPT = [5, 6, 7]


@pytest.fixture
def ask(service, background):
    return lambda **params: background(service.router.generate, PROMPT, **params)


def test_one_request_at_a_time_reaches_every_rank_of_both_roles(service, ask):
    prefills = [service.add(role="prefill") for _ in range(2)]
    decodes = [service.add(role="decode") for _ in range(3)]
    used = []
    for _ in range(6):
        reply = ask()
        (prefill, sender), (decode, receiver) = take_attempt(*prefills), take_attempt(*decodes)
        sender.emit([], "handed_off")
        wait_until(lambda: sum(row["running"] for row in service.router.workers()) == 1, "the sender is done")
        receiver.emit([9], "length")
        reply.result()
        used += [prefill, decode]
    assert [used.count(worker) for worker in prefills + decodes] == [3, 3, 2, 2, 2]


def test_the_least_loaded_worker_is_chosen_and_other_routers_requests_count(service, ask):
    busy, idle = service.add(), service.add()
    busy.status = {"num_running": 5}
    wait_until(lambda: [row["running"] for row in service.router.workers()] == [5, 0], "the load is known")
    replies = [ask() for _ in range(4)]
    for attempt in [idle.next_message() for _ in replies]:
        attempt.emit([9], "length")
    assert [reply.result()["output_ids"] for reply in replies] == [[9]] * 4
    assert not busy.has_messages


def test_both_sides_of_a_handoff_get_one_request_and_one_room(service, ask):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    reply = ask(temperature=1)
    sender, receiver = prefill.next_message(), decode.next_message()
    assert sender.request == receiver.request
    assert (sender.handoff.side, receiver.handoff.side) == ("send", "receive")
    assert (receiver.handoff.room, receiver.handoff.host, receiver.handoff.port) == (
        sender.handoff.room,
        "127.0.0.1",
        8998,
    )
    receiver.emit([9], "length")
    assert reply.result()["output_ids"] == [9]
    assert isinstance(prefill.next_message(), Abort)


@pytest.mark.parametrize("fault", ["dies", "fails"])
def test_a_lost_prefill_makes_decode_prefill_by_itself(service, ask, fault):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    reply = ask()
    sender, receiver = prefill.next_message(), decode.next_message()
    prefill.die() if fault == "dies" else sender.emit([], "error", status_code=500)
    assert decode.next_message() == CancelHandoff(receiver.submit.rid, 0)
    receiver.emit([9], "length")
    assert reply.result()["output_ids"] == [9]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_either_role_serves_alone(service, ask, role):
    worker = service.add(role=role)
    reply = ask()
    attempt = worker.next_message()
    attempt.emit([9], "length")
    assert (attempt.handoff, reply.result()["output_ids"]) == (None, [9])


def test_workers_with_different_page_layouts_are_not_paired(service, ask):
    prefill, decode = service.add(role="prefill", kv="other"), service.add(role="decode")
    reply = ask()
    attempt = decode.next_message()
    attempt.emit([9], "length")
    reply.result()
    assert attempt.handoff is None
    assert not prefill.has_messages


@pytest.mark.parametrize("fault", ["dies", "freezes", "fails", "aborts", "skips tokens"])
def test_a_request_resumes_elsewhere_with_its_seed_and_its_tokens(service, ask, fault):
    first = service.add()
    reply = ask(temperature=1, max_new_tokens=4)
    attempt = first.next_message()
    second = service.add()
    attempt.emit([10, 11])
    match fault:
        case "dies":
            first.die()
        case "freezes":
            first.is_frozen = True
        case "fails":
            attempt.emit([], "error", status_code=500)
        case "aborts":
            attempt.emit([], "abort")
        case "skips tokens":
            attempt.emit([13], position=3)
    resumed = second.next_message()
    assert resumed.submit.attempt == 1
    assert resumed.request == msgspec.structs.replace(attempt.request, output_ids=[10, 11])
    if fault != "dies":
        attempt.emit([99], position=2)
    resumed.emit([11, 12, 13], "length", position=1)
    assert reply.result()["output_ids"] == [10, 11, 12, 13]


def test_a_stream_waits_for_its_own_model_and_never_continues_on_another(service, ask):
    first = service.add()
    reply = ask()
    first.next_message().emit([10])
    other = service.add(model="other")
    first.die()
    wait_until(lambda: service.router.metric("splitserve:held_requests") == 1, "the request is held")
    assert service.router.http.get("/ready").status_code == 200
    service.add().next_message().emit([11], "length")
    assert reply.result()["output_ids"] == [10, 11]
    assert not other.has_messages


def test_a_request_that_arrives_before_any_worker_waits_for_one(service, ask):
    reply = ask()
    wait_until(lambda: service.router.metric("splitserve:held_requests") == 1, "the request is held")
    service.add().next_message().emit([9], "length")
    assert reply.result()["output_ids"] == [9]


def test_a_request_that_keeps_failing_ends_its_stream_with_an_error(service, background):
    worker = service.add()
    events = service.router.stream_generate(PROMPT)
    first_event = background(next, events)
    first = worker.next_message()
    first.emit([10])
    first_event.result()
    first.emit([], "error", status_code=500, message="it broke")
    for _ in range(MAX_STRIKES - 1):
        worker.next_message().emit([], "error", status_code=500, message="it broke")
    last = list(events)[-1]
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["error"]["code"] == 503
    assert "it broke" in last["error"]["message"]


def test_an_engines_refusal_is_a_400_even_for_a_stream_and_is_not_retried(service, background):
    worker = service.add()
    response = background(service.router.http.post, "/generate", json=generate_body(PROMPT) | {"stream": True})
    worker.next_message().emit([], "error", status_code=400, message="too long")
    assert (response.result().status_code, response.result().json()["error"]["message"]) == (400, "too long")
    assert not worker.has_messages


@pytest.mark.parametrize("told_by", ["the service", "the worker"])
def test_a_draining_worker_finishes_what_it_has_and_gets_nothing_new(service, ask, told_by):
    leaving = service.add()
    old_reply = ask()
    old = leaving.next_message()
    staying = service.add()
    staying.status = {"num_running": 9}
    if told_by == "the service":
        service.publish(terminating=[leaving])
    else:
        leaving.is_draining = True
    service.wait_for_state(leaving, "draining")
    wait_until(lambda: service.router.workers()[1]["running"] == 9, "the other worker looks busier")
    new_reply = ask()
    staying.next_message().emit([8], "length")
    old.emit([9], "length")
    leaving.die()
    assert (old_reply.result()["output_ids"], new_reply.result()["output_ids"]) == ([9], [8])


def test_a_long_request_goes_only_where_it_fits(service, ask):
    small, large = service.add(pool_tokens=64), service.add()
    for _ in range(2):
        reply = ask(max_new_tokens=100)
        large.next_message().emit([9], "length")
        reply.result()
    assert not small.has_messages


@pytest.mark.parametrize("is_streaming", [False, True])
def test_hanging_up_aborts_both_sides(service, is_streaming):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    body = msgspec.json.encode(generate_body(PROMPT) | {"stream": is_streaming})
    with socket.create_connection(("127.0.0.1", service.router.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        rid = prefill.next_message().submit.rid
        decode.next_message().emit([9])
    assert prefill.next_message() == decode.next_message() == Abort(rid, 0)


def test_abort_by_id_takes_the_requests_samples_and_spares_longer_ids(service, background):
    worker, post = service.add(), service.router.http.post
    spared = background(post, "/generate", json=generate_body(PROMPT) | {"rid": "job1_7"})
    spared_attempt = worker.next_message()
    doomed = background(post, "/generate", json=generate_body(PROMPT, n=2) | {"rid": "job1"})
    aborts = [Abort(worker.next_message().submit.rid, 0) for _ in range(2)]
    assert post("/abort_request", json={"rid": "job1"}).status_code == 200
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in doomed.result().json()] == ["abort"] * 2
    assert [worker.next_message() for _ in aborts] == aborts
    spared_attempt.emit([9], "length")
    assert spared.result().json()["output_ids"] == [9]


@pytest.mark.parametrize("last_word", ["abort", "death", "silence"])
def test_an_abort_waits_for_the_tokens_that_an_engine_has_not_reported_but_not_for_ever(service, background, last_word):
    worker = service.add()
    events = service.router.stream("/generate", generate_body(PROMPT, stream_interval=10) | {"rid": "job"})
    first = background(next, events)
    (attempt := worker.next_message()).emit([7])
    first.result()
    service.router.http.post("/abort_request", json={"rid": "job"})
    assert worker.next_message() == Abort(attempt.submit.rid, 0)
    if last_word == "abort":
        attempt.emit([8, 9], "abort")
    elif last_word == "death":
        worker.die()
    (reply,) = events
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert reply["output_ids"] == ([7, 8, 9] if last_word == "abort" else [7])


def test_a_client_that_does_not_read_gets_fewer_and_larger_events(service, background):
    worker, num_tokens = service.add(), 4000
    events = service.router.stream_generate(PROMPT, max_new_tokens=num_tokens)
    first = background(next, events)
    attempt = worker.next_message()
    attempt.emit([100000])
    first.result()
    for _ in range(num_tokens - 2):  # event by event, this would be 56 MB
        attempt.emit([100000])
        if attempt.position % 10 == 0:
            service.router.http.get("/health")
    attempt.emit([100000], "length")
    rest = list(events)
    assert rest[-1]["output_ids"] == [100000] * num_tokens
    assert sum(len(event["output_ids"]) * 7 for event in rest) < 16e6


def test_only_a_stream_or_a_stop_string_needs_every_token_reported(service, ask, tiny_model):
    worker = service.add(model_path=tiny_model)
    intervals = []
    for params in ({}, {"stop": "x"}):
        reply = ask(**params)
        attempt = worker.next_message()
        attempt.emit([], "length")
        reply.result()
        intervals.append(attempt.submit.report_interval)
    assert intervals[0] > intervals[1] == 1


def test_a_new_chat_template_takes_over_though_the_fingerprint_stays(service, background, tiny_model, tmp_path):
    old = service.add(model_path=tiny_model)
    revised_model = shutil.copytree(tiny_model, tmp_path / "revised")
    (revised_model / "chat_template.jinja").write_text("<|im_start|>")
    new = service.add(model_path=revised_model)
    service.publish(terminating=[old])
    service.wait_for_state(old, "draining")
    body = {"messages": [{"role": "user", "content": "bada"}]}
    response = background(service.router.http.post, "/v1/chat/completions", json=body)
    attempt = new.next_message()
    attempt.emit([9], "length")
    assert (attempt.request.prompt_ids, response.result().status_code) == ([1], 200)


def test_a_damaged_service_file_changes_nothing_and_its_name_beats_the_workers(service):
    worker = service.add(name="from-worker")
    assert service.router.http.get("/v1/models").json()["data"][0]["id"] == "from-worker"
    service.write(b'{"deeper than any stack": ' + b"[" * 100_000)
    service.router.wait_for_log("keeping the workers")
    service.wait_for_state(worker, "ready")
    service.publish(name="from-service")
    wait_until(lambda: service.router.http.get("/v1/models").json()["data"][0]["id"] == "from-service", "it is renamed")


def test_a_tokenizer_that_brings_code_does_not_get_it_run(service, stack, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w')\nclass Custom: ...")
    (tmp_path / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["custom.Custom", null]}}')
    worker = stack.enter_context(ScriptedWorker(tmp_path))
    service.write(msgspec.json.encode(ServiceState(workers=(WorkerAddress(url=worker.url),))))
    service.router.wait_for_log("cannot load the tokenizer")
    assert [row["state"] for row in service.router.workers()] == ["starting"]
    assert not marker.exists()


def test_a_worker_with_another_secret_is_never_used_and_requests_give_up(stack):
    worker = stack.enter_context(ScriptedWorker(secret=b"another secret of enough bytes"))
    router = stack.enter_context(Server.router("--worker-urls", worker.url, "--worker-wait-timeout", 0.2))
    router.wait_for_log("same --cluster-secret-file")
    assert [router.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    assert router.http.post("/generate", json=generate_body(PROMPT)).status_code == 503


def test_a_router_drains_on_sigterm_and_passes_on_a_given_bootstrap_port(stack, background):
    prefill, decode = (stack.enter_context(ScriptedWorker(role=role)) for role in ("prefill", "decode"))
    flags = ("--prefill", prefill.url, 9100, "--decode", decode.url)
    router = stack.enter_context(Server.router(*flags)).wait_for_workers(2)
    events = background(list, router.stream_generate(PROMPT))
    attempt = decode.next_message()
    assert attempt.handoff.port == router.workers()[0]["bootstrap_port"] == 9100
    router.process.send_signal(signal.SIGTERM)
    wait_until(lambda: router.http.get("/ready").status_code == 503, "readiness fails")
    assert router.http.post("/generate", json=generate_body(PROMPT)).status_code == 503
    attempt.emit([9], "length")
    assert events.result()[-1]["output_ids"] == [9]
    assert router.wait_exit() == 0


def test_a_drain_has_a_deadline(stack, background):
    worker = stack.enter_context(ScriptedWorker())
    router = stack.enter_context(Server.router("--worker-urls", worker.url, "--drain-timeout", 0.2)).wait_ready()
    response = background(router.http.post, "/generate", json=generate_body(PROMPT))
    worker.next_message()
    router.process.send_signal(signal.SIGTERM)
    assert response.result().status_code == 503
    assert router.wait_exit() == 0
