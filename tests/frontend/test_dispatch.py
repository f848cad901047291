"""Records, full queues, pins and a worker's frontend options: a real router over scripted workers."""

import copy
import itertools
import socket

import msgspec
import numpy as np
import pytest

from scripted_service import take_attempt
from servers import generate_body, wait_until
from splitserve.protocol.messages import Abort, CancelHandoff
from splitserve.protocol.records import record_type
from splitserve.routing.probation import MAX_STRIKES
from tiny_models import tiny_tokenizer

PROMPT = [5, 6, 7, 8, 9]
WITH_LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}
FULL = {"status_code": 503, "message": "the queue is full", "is_busy": True}


@pytest.fixture
def ask(service, background):
    def ask(fields=None, prompt=PROMPT, path="/generate", **params):
        return background(service.router.http.post, path, json=generate_body(prompt, **params) | (fields or {}))

    return ask


def records(*logprobs):
    return np.array(logprobs, "<f4").tobytes()


def logprobs_of(reply, side):
    return [logprob for logprob, _, _ in reply["meta_info"][f"{side}_token_logprobs"]]


def wait_for_running(service, count):
    wait_until(lambda: sum(row["running"] for row in service.router.workers()) == count, f"{count} attempts run")


def test_tokens_wait_for_the_prompts_records_which_only_the_first_samples_sender_is_asked_for(service, background):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    events = background(list, service.router.stream("/generate", generate_body(PROMPT, n=2) | WITH_LOGPROBS))
    senders, receivers = ([worker.next_message() for _ in range(2)] for worker in (prefill, decode))
    assert [attempt.request.inspection.prompt_position for attempt in senders + receivers] == [1, None, None, None]
    senders[0].emit_prompt_records(1, records(-1, -2))
    for receiver in receivers:
        receiver.emit([10], "length", records=records(-5))
    wait_for_running(service, 1)
    senders[0].emit_prompt_records(3, records(-3, -4))
    assert sorted(event["index"] for event in events.result()) == [0, 1]
    for event in events.result():
        assert (logprobs_of(event, "input"), logprobs_of(event, "output")) == ([None, -1, -2, -3, -4], [-5])


@pytest.mark.parametrize("fault", ["dies", "is full", "skips records"])
def test_only_the_missing_prompt_records_are_asked_of_decode_when_prefill_fails_midway(service, ask, fault):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    reply = ask(WITH_LOGPROBS)
    sender, receiver = prefill.next_message(), decode.next_message()
    sender.emit_prompt_records(1, records(-1, -2))
    match fault:
        case "dies":
            prefill.die()
        case "is full":
            sender.emit([], "error", **FULL)
        case "skips records":
            sender.emit_prompt_records(4, records(-4))
    assert decode.next_message() == Abort(receiver.submit.rid, 0)
    resumed = decode.next_message()
    assert (resumed.handoff, resumed.request.inspection.prompt_position) == (None, 3)
    resumed.emit_prompt_records(3, records(-3, -4))
    resumed.emit([10], "length", records=records(-5))
    assert logprobs_of(reply.result().json(), "input") == [None, -1, -2, -3, -4]


def test_a_prefill_that_dies_after_its_records_costs_only_the_handoff(service, ask):
    prefill, decode = service.add(role="prefill"), service.add(role="decode")
    reply = ask(WITH_LOGPROBS)
    sender, receiver = prefill.next_message(), decode.next_message()
    sender.emit_prompt_records(1, records(-1, -2, -3, -4))
    prefill.die()
    assert decode.next_message() == CancelHandoff(receiver.submit.rid, 0)
    receiver.emit([10], "length", records=records(-5))
    assert logprobs_of(reply.result().json(), "input") == [None, -1, -2, -3, -4]


def test_records_resume_with_no_gap_and_no_repeat(service, ask):
    worker = service.add()
    reply = ask(WITH_LOGPROBS)
    attempt = worker.next_message()
    attempt.emit_prompt_records(1, records(-1))
    attempt.emit([], "error", status_code=500)
    attempt = worker.next_message()
    assert attempt.request.inspection.prompt_position == 2
    attempt.emit_prompt_records(1, records(-99, -2, -3, -4))
    attempt.emit([10, 11], "error", status_code=500, records=records(-5, -6))
    attempt = worker.next_message()
    assert (attempt.request.output_ids, attempt.request.inspection.prompt_position) == ([10, 11], None)
    attempt.emit([11, 12], "length", position=1, records=records(-99, -7))
    assert logprobs_of(reply.result().json(), "input") == [None, -1, -2, -3, -4]
    assert logprobs_of(reply.result().json(), "output") == [-5, -6, -7]


def test_a_sample_does_not_wait_for_ever_for_the_records_of_an_aborted_one(service, ask):
    worker = service.add()
    reply = ask(WITH_LOGPROBS | {"rid": "job"}, n=2)
    worker.next_message()
    worker.next_message().emit([10], "length", records=records(-5))
    service.router.http.post("/abort_request", json={"rid": "job_0"})
    assert [sample["meta_info"]["finish_reason"]["type"] for sample in reply.result().json()] == ["abort"] * 2


def test_full_queues_are_tried_once_each_and_are_no_failures(service, ask):
    workers = [service.add() for _ in range(MAX_STRIKES + 1)]
    num_resumed = service.router.metric("splitserve:resumed_requests_total")
    for has_room in (True, False):
        reply, tried = ask(), set()
        while len(tried) < len(workers):
            worker, attempt = take_attempt(*workers)
            assert worker not in tried
            tried.add(worker)
            if has_room and len(tried) == len(workers):
                attempt.emit([9], "length")
            else:
                attempt.emit([], "error", **FULL)
        assert reply.result().status_code == (200 if has_room else 503)
    assert reply.result().headers["retry-after"] == "1"
    assert service.router.metric("splitserve:resumed_requests_total") == num_resumed


def test_an_answer_that_has_begun_waits_for_room_in_a_full_queue(service, ask):
    worker = service.add()
    reply = ask()
    worker.next_message().emit([10], "error", status_code=500)
    for _ in range(MAX_STRIKES):
        worker.next_message().emit([], "error", **FULL)
    worker.next_message().emit([11], "length")
    assert reply.result().json()["output_ids"] == [10, 11]


def test_a_prompts_samples_go_to_one_pair_and_its_neighbours_to_another(service, ask):
    prefills, decodes = ([service.add(role=role) for _ in range(2)] for role in ("prefill", "decode"))
    reply = ask(prompt=[[5], [6]], n=3)
    for workers in (prefills, decodes):
        attempts = [[worker.next_message() for _ in range(3)] for worker in workers]
        assert sorted([attempt.request.prompt_ids for attempt in own] for own in attempts) == [[[5]] * 3, [[6]] * 3]
    for attempt in itertools.chain(*attempts):
        attempt.emit([9], "length")
    assert reply.result().status_code == 200


def test_a_scores_items_go_to_one_prefill_engine_with_no_handoff(service, background):
    prefills, decode = [service.add(role="prefill") for _ in range(2)], service.add(role="decode")
    body = {"query": [5], "items": [[6], [7], [8]], "label_token_ids": [9]}
    reply = background(service.router.http.post, "/v1/score", json=body)
    worker, first = take_attempt(*prefills)
    for attempt in (first, worker.next_message(), worker.next_message()):
        assert attempt.handoff is None
        attempt.emit([10], "length", records=records(-1, 0))
    assert reply.result().json()["scores"] == [[1.0]] * 3
    assert not decode.has_messages


def test_scores_from_two_sets_of_weights_are_never_given_together(service, background):
    worker = service.add()
    body = {"query": [5], "items": [[6], [7]], "label_token_ids": [8]}
    reply = background(service.router.http.post, "/v1/score", json=body)
    first, second = worker.next_message(), worker.next_message()
    record = bytes(record_type(first.request.inspection, 0).itemsize)
    first.emit([9], "length", records=record)
    first.announce_weights("newer")
    second.emit([9], "length", records=record)
    assert (reply.result().status_code, "weights changed" in reply.result().text) == (503, True)


@pytest.mark.parametrize("field", ["routed_dp_rank", "data_parallel_rank"])
def test_pins_beat_the_load_until_their_engine_is_gone(service, ask, field):
    prefills, decodes = ([service.add(role=role, dp_rank=rank) for rank in (0, 1)] for role in ("prefill", "decode"))
    for name in (field, "disagg_prefill_dp_rank"):
        assert ask({name: 2}).result().json()["error"]["param"] == name
    replies = [ask({field: 1, "disagg_prefill_dp_rank": 0, "priority": 7}) for _ in range(2)]
    for _ in replies:
        assert prefills[0].next_message().request.priority == 7
        decodes[1].next_message().emit([10])
    decodes[1].die()
    for _ in replies:
        decodes[0].next_message().emit([11], "length")
    assert [reply.result().json()["output_ids"] for reply in replies] == [[10, 11]] * 2


def test_a_background_request_outlives_its_client(service):
    worker, attempts = service.add(), []
    for fields in ({"background": True}, {}):
        body = msgspec.json.encode(generate_body(PROMPT) | fields)
        with socket.create_connection(("127.0.0.1", service.router.port)) as connection:
            connection.sendall(
                b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            attempts.append(worker.next_message())
    survivor, doomed = attempts
    assert worker.next_message() == Abort(doomed.submit.rid, 0)
    wait_for_running(service, 1)
    survivor.emit([9], "length")
    wait_for_running(service, 0)
    assert not worker.has_messages


def test_an_engines_refusal_names_the_clients_field(service, ask):
    worker = service.add()
    reply = ask(regex="(")
    worker.next_message().emit([], "error", status_code=400, message="regex: unclosed group")
    error = reply.result().json()["error"]
    assert (error["param"], error["message"]) == ("sampling_params.regex", "sampling_params.regex: unclosed group")


def test_a_grammar_waits_for_the_end_of_required_reasoning_whose_tokens_are_counted(service, ask, tmp_path):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    end_id = tokenizer.convert_tokens_to_ids("</think>")
    worker = service.add(model_path=tmp_path, options={"reasoning_parser": "qwen3"})
    reply = ask({"require_reasoning": True}, regex="a")
    attempt = worker.next_message()
    attempt.emit([10, 11, end_id, 12], "length")
    assert attempt.request.shaping.grammar.after_token_id == end_id
    assert reply.result().json()["meta_info"]["reasoning_tokens"] == 3


def test_incremental_events_hold_only_what_is_new(service, background, tiny_model):
    worker = service.add(model_path=tiny_model, options={"incremental_streaming_output": True, "stream_interval": 2})
    events = service.router.stream("/generate", generate_body(PROMPT) | {"return_logprob": True})
    pieces = [tiny_tokenizer().encode(text) for text in ("bada", " kilo vu")]
    first = background(next, events)
    attempt = worker.next_message()
    attempt.emit(pieces[0], records=records(*[-1] * len(pieces[0])))
    first = first.result()
    attempt.emit(pieces[1], "length", records=records(*[-2] * len(pieces[1])))
    (last,) = events
    assert [(event["text"], event["output_ids"]) for event in (first, last)] == [
        ("bada", pieces[0]),
        (" kilo vu", pieces[1]),
    ]
    assert logprobs_of(last, "output") == [-2] * len(pieces[1])
    counts = [last["meta_info"][key] for key in ("completion_tokens", "output_token_logprobs_length")]
    assert (counts, attempt.submit.report_interval) == ([sum(map(len, pieces))] * 2, 2)


def answered(worker, reply):
    attempt = worker.next_message()
    attempt.emit([9], "length")
    assert reply.result().status_code == 200, reply.result().text
    return attempt


def test_a_requests_own_stream_interval_beats_the_servers(service, ask):
    worker = service.add(options={"stream_interval": 2})
    assert answered(worker, ask({"stream": True}, stream_interval=5)).submit.report_interval == 5


def test_preferred_params_fill_only_what_a_client_leaves_out(service, ask, background, tiny_model):
    preferred = '{"temperature": 0.5, "top_k": 7, "max_new_tokens": 9, "presence_penalty": 1, "min_new_tokens": 2}'
    worker = service.add(model_path=tiny_model, options={"preferred_sampling_params": preferred})
    native = answered(worker, ask(temperature=None, top_k=-1, presence_penalty=0)).request
    assert (native.sampling.temperature, native.sampling.top_k, native.max_new_tokens) == (0.5, 0, 9)
    assert (native.shaping.presence_penalty, native.shaping.min_new_tokens) == (0, 2)
    body = {"prompt": PROMPT, "temperature": 1, "max_tokens": 3, "min_tokens": 0}
    openai = answered(worker, background(service.router.http.post, "/v1/completions", json=body)).request
    assert (openai.sampling.temperature, openai.sampling.top_k, openai.max_new_tokens) == (1, 7, 3)
    assert (openai.shaping.presence_penalty, openai.shaping.min_new_tokens) == (1, 0)


def test_auto_truncation_cuts_the_token_limit_and_then_the_prompts_end(service, ask, tiny_model):
    worker = service.add(model_path=tiny_model, pool_tokens=64, options={"allow_auto_truncate": True})
    text = "bada kilo " * 10000
    for prompt, expected in (
        (PROMPT, (PROMPT, 59)),
        (list(range(100)), (list(range(63)), 1)),
        (text, (tiny_tokenizer().encode(text[:1000])[:63], 1)),
    ):
        request = answered(worker, ask(prompt=prompt, max_new_tokens=100)).request
        assert (request.prompt_ids, request.max_new_tokens) == expected


def test_an_open_ended_answer_is_cut_to_the_logprobs_that_a_reply_may_hold(service, ask):
    worker = service.add()
    reply = ask({"return_logprob": True, "token_ids_logprob": list(range(1023))}, n=4, max_new_tokens=None)
    attempts = [worker.next_message() for _ in range(4)]
    for attempt in attempts:
        attempt.emit([], "length")
    assert (reply.result().status_code, attempts[0].request.max_new_tokens) == (200, 2**23 // 4096)


def test_large_requests_never_share_a_frame_beyond_its_limit(service, ask):
    worker = service.add()
    reply = ask(n=40, regex="a" * 2**20)
    for attempt in [worker.next_message() for _ in range(40)]:
        attempt.emit([9], "length")
    assert reply.result().status_code == 200
    assert 2**20 < worker.max_frame_bytes < 18 * 2**20


def test_a_worker_that_was_stuck_is_ready_again_only_once_it_says_so_itself(service):
    worker = service.add()
    worker.status = {"is_stuck": True}
    service.wait_for_state(worker, "unreachable")
    worker.is_draining, worker.status = True, {}  # its engine has recovered, and its own frontend does not know yet
    state = wait_until(lambda: {row["state"] for row in service.router.workers()} - {"unreachable"}, "it recovers")
    assert state == {"draining"}
    worker.is_draining = False
    service.wait_for_state(worker, "ready")
