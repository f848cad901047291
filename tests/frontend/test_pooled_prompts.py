"""A real router over scripted workers whose model embeds or classifies."""

import math
import struct

import msgspec
import pytest

from scripted_service import take_attempt
from servers import wait_until
from splitserve.protocol.info import PoolingInfo
from splitserve.protocol.report import RouterReport
from splitserve.protocol.service import Trial

EMBEDS = PoolingInfo(size=2)
PROMPT = list(range(5, 205))


def answer(attempt, *values):
    output = attempt.output([], "length")
    output.vector = struct.pack(f"<{len(values)}f", *values)
    attempt.emit_outputs([output])


def ask(service, background, path="/encode", **body):
    return background(service.router.http.post, path, json=body or {"input_ids": PROMPT})


def test_both_roles_share_the_work_and_hand_nothing_off(service, background):
    workers = [service.add(role=role, pooling=EMBEDS) for role in ("prefill", "decode")]
    reply = ask(service, background, input_ids=[[index, *PROMPT] for index in range(4)])
    attempts = [take_attempt(*workers) for _ in range(4)]
    for _, attempt in attempts:
        answer(attempt, attempt.request.prompt_ids[0], 1)
    assert [each["embedding"] for each in reply.result().json()] == [[index, 1] for index in range(4)]
    assert {(worker, attempt.handoff) for worker, attempt in attempts} == {(worker, None) for worker in workers}


@pytest.mark.parametrize("fault", ["die", "begin_drain"])
def test_another_worker_takes_the_prompt_of_one_that_goes(service, background, fault):
    workers = [service.add(pooling=EMBEDS) for _ in range(2)]
    reply = ask(service, background)
    first, _ = take_attempt(*workers)
    getattr(first, fault)()
    attempt = next(worker for worker in workers if worker is not first).next_message()
    assert (attempt.request.prompt_ids, attempt.handoff) == (PROMPT, None)
    answer(attempt, 3, 4)
    assert reply.result().json()["embedding"] == [3, 4]


def test_a_new_revision_is_probed_for_a_vector_and_needs_no_peer(service):
    service.add(revision="old", role="prefill", pooling=EMBEDS)
    new = service.add(revision="new", role="decode", pooling=EMBEDS)
    service.trial = Trial(untested=("new",))
    service.publish()
    attempt = new.next_message()
    assert (attempt.request.pooled is not None, attempt.handoff) == (True, None)
    answer(attempt, 3, 4)

    def probes():
        return msgspec.json.decode(service.router.http.get("/report").content, type=RouterReport).probes

    probe = wait_until(probes, "a result")["new"]
    assert (probe.outcome, probe.needs_peer) == ("alone", False)


@pytest.mark.parametrize(
    ("problem_type", "expected"),
    [("", [0.25, 0.75]), ("multi_label_classification", [0.5, 0.75]), ("regression", [0, math.log(3)])],
)
def test_a_classifier_reads_the_last_token_before_padding(service, background, problem_type, expected):
    worker = service.add(pooling=PoolingInfo(size=2, labels=["no", "yes"], problem_type=problem_type, padding_id=9))
    reply = ask(service, background, "/v1/classify", input=[5, 9, 6, 9, 9])
    attempt = worker.next_message()
    assert attempt.request.prompt_ids == [5, 9, 6]
    answer(attempt, 0, math.log(3))
    assert reply.result().json()["data"] == [
        {"index": 0, "label": "yes", "probs": pytest.approx(expected), "num_classes": 2}
    ]


def test_a_batch_never_mixes_weights_or_passes_on_what_is_not_a_number(service, background):
    worker = service.add(pooling=EMBEDS)
    reply = ask(service, background)
    answer(worker.next_message(), math.nan, 1)
    assert reply.result().status_code == 500

    reply = ask(service, background, input_ids=[[5], [6]])
    first, second = worker.next_message(), worker.next_message()
    answer(first, 1, 2)
    second.announce_weights("other")
    answer(second, 1, 2)
    assert (reply.result().status_code, "weights changed" in reply.result().text) == (503, True)


def test_a_model_that_generates_says_how_to_embed_with_it(service):
    service.add()
    for path, words in (("/v1/embeddings", "--is-embedding"), ("/v1/classify", "has no classifier")):
        response = service.router.http.post(path, json={"input": PROMPT})
        assert (response.status_code, words in response.text) == (400, True)
