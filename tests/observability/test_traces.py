"""Traces and JSON logs of real processes on the fake runner. Those of the last test do not survive it."""

import contextlib
import json
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from fake_service import body_of, expected, fake_worker, post
from otlp_receiver import PARENT_ID, OtlpReceiver, caller
from servers import Server, wait_until

JSON_LOGS = ("--log-format", "json", "--log-level", "debug")
SLOW_STEP_S = 0.2


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("model") / "fake").mkdir()
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(OtlpReceiver())

        def tracing(endpoint, delay_ms):
            stack.enter_context(mock.patch.dict(os.environ, OTEL_BSP_SCHEDULE_DELAY=str(delay_ms)))
            return "--enable-trace", "--otlp-traces-endpoint", endpoint, *JSON_LOGS

        prefill = stack.enter_context(fake_worker(folder, *JSON_LOGS, role="prefill"))
        spare = stack.enter_context(fake_worker(folder, "--replica-slot", 1, *JSON_LOGS, role="decode"))
        # Its spans leave only as it exits.
        decode = stack.enter_context(fake_worker(folder, *tracing(collector.http_endpoint, 10**7), role="decode"))
        flags = ("--worker-urls", prefill.url, decode.url, spare.url, "--max-traces-per-second", 1e-6)
        with mock.patch.dict(os.environ, OTEL_SERVICE_NAME="chat"):
            router = stack.enter_context(Server.router(*flags, *tracing(collector.grpc_endpoint, 20)))
        router.wait_for_workers(3)
        yield SimpleNamespace(collector=collector, router=router, prefill=prefill, decode=decode, spare=spare)
        assert "Traceback" not in router.log


def send(server, prompt, num_tokens, headers, **fields):
    return server.http.post("/generate", json=body_of(prompt, num_tokens, **fields), headers=headers)


def engine_of(span, side="engine"):
    return span.attributes[f"splitserve.{side}.role"], span.attributes[f"splitserve.{side}.dp_rank"]


def log_of(server):
    """Every line but the two that scripts wait for."""
    lines = server.log.split("\n")[:-1]
    return [json.loads(line) for line in lines if not line.startswith(("Listening on", "The server is fired up"))]


@contextlib.contextmanager
def slowed(server):
    post(server, "/slow_down", forward_sleep_time=SLOW_STEP_S)
    yield
    post(server, "/slow_down")


def test_a_trace_continues_the_callers_through_a_handoff(service):
    (trace_id, headers), prompt, began_s = caller(), [1, *range(39)], time.time()
    body = body_of(prompt, 900, stream=True, rid="order-66", routed_dp_rank=0)
    body["sampling_params"]["stream_interval"] = 100
    with slowed(service.router), service.router.http.stream("POST", "/generate", json=body, headers=headers) as reply:
        wait_until(lambda: not service.router.workers()[0]["running"], "the prefill worker has reported")
        post(service.router, "/slow_down")
        reply.read()
    root, spans = service.collector.trace(trace_id)
    assert (root.name, root.parent_id, root.trace_state, root.error) == ("POST /generate", PARENT_ID, "shop=7", None)
    assert (root.protocol, root.resource["service.name"]) == ("grpc", "chat")
    assert root.attributes.items() >= {
        ("gen_ai.response.id", "order-66"),
        ("gen_ai.usage.input_tokens", 40),
        ("gen_ai.usage.output_tokens", 900),
    }
    assert [span.name for span in spans] == ["prepare", "queue", "prefill", "transfer", "decode"]
    _, _, prefill, transfer, decode = spans
    assert (engine_of(prefill), engine_of(decode)) == (("prefill", 0), ("decode", 0))
    assert (transfer.attributes["splitserve.tokens"], decode.attributes["splitserve.tokens"]) == (40, 900)
    assert prefill.ended_s - prefill.began_s >= SLOW_STEP_S
    assert began_s < root.began_s < root.ended_s < time.time()
    assert all(root.began_s <= span.began_s <= span.ended_s <= root.ended_s for span in spans)
    assert {span.parent_id for span in spans} == {root.span_id}


def test_a_caller_decides_for_its_own_trace_and_the_others_share_a_rate(service):
    unsampled, broken = caller("00")[1], {"traceparent": f"00-{'0' * 32}-{PARENT_ID}-01"}
    trace_id, sampled = caller()
    for rid, headers in {"rate-no": unsampled, "rate-first": broken, "rate-over": {}, "rate-yes": sampled}.items():
        assert send(service.router, [2, 3], 1, headers, rid=rid).status_code == 200
    service.collector.trace(trace_id)
    roots = {span.attributes.get("gen_ai.response.id", ""): span.parent_id for span in service.collector.spans}
    assert {rid: parent for rid, parent in roots.items() if "rate-" in rid} == {"rate-first": "", "rate-yes": PARENT_ID}


def test_each_answer_of_a_call_has_a_span_up_to_a_limit(service):
    trace_id, headers = caller()
    send(service.router, [3, 4, 5], 2, headers, n=20)
    root, spans = service.collector.trace(trace_id)
    answers = {span.span_id for span in spans if span.parent_id == root.span_id}
    assert len(answers) == 16
    assert {span.parent_id for span in spans if span.name == "decode"} == answers
    assert root.attributes["gen_ai.usage.output_tokens"] == 40


def test_a_refusal_and_a_client_that_leaves_are_traced(service):
    trace_id, headers = caller()
    assert send(service.router, [987654321], 1, headers).status_code == 400
    root, spans = service.collector.trace(trace_id)
    assert (root.attributes["error.type"], root.error, spans) == ("400", None, [])
    assert "987654321" not in repr(root)

    trace_id, headers = caller()
    body = body_of([4, 5], 3000, stream=True)
    with slowed(service.router), service.router.http.stream("POST", "/generate", json=body, headers=headers) as reply:
        next(reply.iter_lines())
    assert service.collector.trace(trace_id)[0].attributes["gen_ai.response.finish_reasons"] == ["abort"]


def test_json_logs_have_the_clients_id_in_frontend_and_engines_and_a_prompt_only_on_request(service):
    rid, prompt = 'a "quoted"\nid %s \x1b[2J', [5, 41, 42, 43, 44]
    send(service.router, prompt, 8, {}, rid=rid, routed_dp_rank=0)
    for worker in (service.prefill, service.decode):
        line = next(line for line in log_of(worker) if line.get("rid") == rid)
        assert (line["process"], line["level"]) == ("engine", "debug")
    assert not any(
        "41,42" in server.log.replace(" ", "") for server in (service.router, service.prefill, service.decode)
    )

    post(service.router, "/configure_logging", log_requests=True)
    send(service.router, prompt, 8, {}, rid=rid)
    post(service.router, "/configure_logging", log_requests=False)
    start, *_ = wait_until(lambda: [line for line in log_of(service.router) if "request" in line], "it is logged")
    assert (start["rid"], start["process"], start["request"]["input_ids"]) == (rid, "frontend", prompt)


def test_a_drain_and_a_death_are_migrations_and_a_server_sends_its_last_spans_as_it_exits(service):
    own_id, headers = caller()
    send(service.decode, [6, 7, 8], 2, headers)

    (trace_id, headers), prompt = caller(), [7, *range(30)]
    post(service.router, "/slow_down", forward_sleep_time=SLOW_STEP_S)
    body = body_of(prompt, 3000, stream=True, routed_dp_rank=0, rid="traveller")
    with service.router.http.stream("POST", "/generate", json=body, headers=headers) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        service.decode.process.terminate()
        moved = next(event for event in events if event["meta_info"]["dp_rank"] == 1)
        next(events)
        os.killpg(service.spare.process.pid, signal.SIGKILL)
        last = next(event for event in events if event["meta_info"]["dp_rank"] == 0)
    assert last["output_ids"] == expected(prompt, len(last["output_ids"]))

    _, spans = service.collector.trace(trace_id)
    drain, death = (span for span in spans if span.name == "migration")
    decodes = [span for span in spans if span.name == "decode"]
    assert [engine_of(span) for span in decodes] == [("decode", 0), ("decode", 1), ("prefill", 0)]
    assert (engine_of(drain, "source"), engine_of(drain)) == (("decode", 0), ("decode", 1))
    assert "shutting down" in drain.attributes["splitserve.cause"]
    assert "lost the engine" in death.attributes["splitserve.cause"]
    assert drain.attributes["splitserve.tokens"] <= len(moved["output_ids"]) < death.attributes["splitserve.tokens"]
    assert (death.began_s, death.ended_s) == (decodes[1].ended_s, decodes[2].began_s)
    assert any(line.get("rid") == "traveller" and "resumes" in line["message"] for line in log_of(service.router))

    assert service.decode.wait_exit() == 0
    root, spans = service.collector.trace(own_id)
    assert (root.protocol, root.resource["service.name"]) == ("http", "splitserve")
    assert [span.name for span in spans] == ["prepare", "queue", "prefill", "decode"]
