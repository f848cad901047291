"""Revisions on trial: who gets requests, and what the router reports of them."""

import math

import msgspec
import pytest

from scripted_service import Service, take_attempt
from servers import Server, generate_body, wait_until
from splitserve.protocol.report import Probe, RouterReport
from splitserve.protocol.service import ServiceState, Trial, WorkerAddress


def report_of(router):
    return msgspec.json.decode(router.http.get("/report").content, type=RouterReport)


def put_on_trial(service, **fields):
    service.trial = Trial(round=repr(fields), **fields)
    service.publish()
    wait_until(lambda: report_of(service.router).round == repr(fields), "the router knows the trial")


def ask(service, background):
    return background(service.router.http.post, "/generate", json=generate_body([1, 2, 3], max_new_tokens=2))


def answerer(service, background, workers):
    reply = ask(service, background)
    worker, attempt = take_attempt(*workers)
    attempt.emit([8, 9], "length")
    assert reply.result().status_code == 200
    return worker


@pytest.mark.parametrize("model", ["m", "another"])
def test_a_canary_gets_its_share_whatever_its_number_of_workers(service, background, model):
    workers = [service.add(revision="old"), *(service.add(revision="new", model=model) for _ in range(3))]
    put_on_trial(service, canary=("new",), percent=20)
    num_old = [answerer(service, background, workers) for _ in range(120)].count(workers[0])
    assert abs(num_old - 96) < 5 * math.sqrt(120 * 0.2 * 0.8)
    report = report_of(service.router)
    assert (report.others.num_requests, report.canary.num_requests) == (num_old, 120 - num_old)
    assert report.canary.first_token.count == report.canary.next_token.count == 120 - num_old

    put_on_trial(service, canary=("new",), percent=0)
    assert {answerer(service, background, workers) for _ in range(10)} == {workers[0]}
    assert report_of(service.router).canary.num_requests == 0


def test_failures_count_against_the_canary_even_if_no_client_sees_them(service, background):
    old, new = service.add(revision="old"), service.add(revision="new")
    put_on_trial(service, canary=("new",), percent=100)
    reply = ask(service, background)
    new.next_message().emit([8], "error", status_code=500, message="broken")
    old.next_message().emit([9], "length")
    assert reply.result().json()["output_ids"] == [8, 9]
    reply = ask(service, background)
    new.next_message().emit([], "error", status_code=400, message="the client's own fault")
    assert reply.result().status_code == 400
    report = report_of(service.router)
    assert (report.canary.num_requests, report.canary.num_resumed, report.canary.num_errors) == (2, 1, 0)
    assert (report.others.num_requests, report.others.num_resumed) == (0, 0)


def test_a_canary_that_answers_nobody_does_not_look_flawless(service, background):
    old, new = service.add(revision="old", pool_tokens=1000), service.add(revision="new", pool_tokens=32)
    put_on_trial(service, canary=("new",), percent=100)
    assert service.router.http.post("/generate", json=generate_body([1] * 40, max_new_tokens=2)).status_code == 400

    reply = ask(service, background)
    new.next_message().emit([], "error", status_code=503, message="full", is_busy=True)
    old.next_message().emit([8, 9], "length")
    assert reply.result().status_code == 200

    reply = ask(service, background)
    new.next_message()
    service.router.http.post("/abort_request", json={"abort_all": True})
    reply.result()
    score = report_of(service.router).canary
    assert (score.num_requests, score.num_resumed, score.num_unanswered) == (3, 1, 2)


def test_a_failed_prefill_counts_against_the_prefill_workers_revision(service, background):
    prefill, decode = service.add(revision="new", role="prefill"), service.add(revision="old", role="decode")
    put_on_trial(service, canary=("new",), percent=100)
    reply = ask(service, background)
    attempt = decode.next_message()
    prefill.next_message().emit([], "error", status_code=500, message="broken")
    decode.next_message()  # which cancels the handoff
    attempt.emit([8, 9], "length")
    assert reply.result().status_code == 200
    assert report_of(service.router).canary.num_resumed == 1


def test_an_untested_revision_gets_its_probe_and_then_only_what_nobody_else_can_take(service, background):
    old, new = service.add(revision="old"), service.add(revision="new")
    put_on_trial(service, untested=("new",))
    new.next_message().emit([5, 6], "length")
    assert wait_until(lambda: report_of(service.router).probes, "a result")["new"].outcome == "alone"
    assert {answerer(service, background, [old, new]) for _ in range(6)} == {old}
    service.publish(terminating=[old])
    service.wait_for_state(old, "draining")
    assert answerer(service, background, [old, new]) is new


def test_a_revision_is_no_longer_called_alone_once_its_probe_with_a_peer_has_begun(service):
    decode = service.add(revision="new", role="decode")
    put_on_trial(service, untested=("new",))
    decode.next_message().emit([5, 6], "length")
    wait_until(lambda: report_of(service.router).probes, "a result")
    service.add(revision="old", role="prefill").next_message()
    assert report_of(service.router).probes == {}


def test_the_report_sums_each_roles_load(service):
    for role in ("prefill", "decode", "decode"):
        service.add(role=role, pool_tokens=1000).status = {"num_used_tokens": 400, "num_queued_tokens": 100}

    def loads():
        return {role: (each.num_queued_tokens, each.kv_usage) for role, each in report_of(service.router).loads.items()}

    wait_until(lambda: loads() == {"prefill": (100, 0.5), "decode": (200, 1.0)}, "the loads add up")


def test_an_idle_router_is_ready_lists_its_model_and_tells_of_the_request_that_it_holds(stack, tmp_path, background):
    service = Service(tmp_path / "service.json", stack)
    assert service.router.http.get("/ready").status_code == 503
    service.write(msgspec.json.encode(ServiceState(served_model_name="asleep", is_idle=True)))
    service.router.wait_ready()
    assert service.router.http.get("/v1/models").json()["data"][0]["id"] == "asleep"
    assert report_of(service.router).quiet_s is None
    reply = ask(service, background)
    wait_until(lambda: report_of(service.router).quiet_s == 0, "the request is held")
    service.add().next_message().emit([8, 9], "length")
    assert reply.result().status_code == 200


def test_a_probe_moves_real_kv_or_says_why_it_cannot(stack, tmp_path, tiny_model):
    def result_with(prefill):
        workers = (WorkerAddress(url=prefill.url, revision=prefill.url), WorkerAddress(url=decode.url, revision="d"))
        service.write(msgspec.json.encode(ServiceState(workers=workers)))
        wait_until(
            lambda: (
                {(row["url"], row["state"]) for row in router.workers()} == {(each.url, "ready") for each in workers}
            ),
            "both serve",
        )
        service.write(msgspec.json.encode(ServiceState(workers=workers, trial=Trial(untested=(prefill.url,)))))
        return wait_until(lambda: report_of(router).probes.get(prefill.url), "a result")

    decode = stack.enter_context(Server.worker(tiny_model, role="decode"))
    sound = stack.enter_context(Server.worker(tiny_model, role="prefill"))
    impatient = stack.enter_context(Server.worker(tiny_model, "--disaggregation-timeout", 1e-6, role="prefill"))
    service = Service(tmp_path / "service.json", stack)
    router = service.router

    assert result_with(sound) == Probe(outcome="moved", transport="tcp", detail="the receiver has no other transport")
    assert report_of(router).transports == {"tcp": "the receiver has no other transport"}
    failed = result_with(impatient)
    assert failed.outcome == "failed"
    assert failed.detail.startswith("decode rank 0 got no KV from prefill rank 0: ")
    assert "no reason" not in failed.detail
