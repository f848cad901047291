"""More handoffs than an engine has connections for, and many that are aborted before they are paired."""

import contextlib
import os
from unittest import mock

import psutil
import pytest

from engine_client import fake_engine, wait_until
from fake_runner import reference_output
from splitserve.protocol.messages import Abort, SubmitBatch


def engine_of(role):
    return fake_engine(disaggregation_mode=role, disaggregation_timeout=300)


def count_files(engine):
    return psutil.Process(engine.process.pid).num_fds()


def prepare(prefill, decode, count):
    senders, receivers = [], []
    for index in range(count):
        prompt_ids, (send, receive) = [*divmod(index, 50), 1], prefill.handoff()
        senders.append(prefill.client.prepare(prompt_ids, 2, handoff=send))
        receivers.append(decode.client.prepare(prompt_ids, 2, handoff=receive))
    return senders, receivers


def submit(engine, answers):
    engine.client.send(SubmitBatch([answer.submit for answer in answers]))


def wait_for(condition, *engines):
    """Each client keeps its heartbeat up."""
    wait_until(lambda: all(engine.client.status() for engine in engines) and condition())


def assert_all_handed_off(prefill, decode, receivers):
    wait_for(lambda: all(answer.finish for answer in receivers), prefill, decode)
    assert all(answer.token_ids == reference_output(answer.submit.request.prompt_ids, 2) for answer in receivers)
    assert {answer.cached_tokens.peer for answer in receivers} == {3}


def test_a_crowd_of_early_receivers_is_served_and_aborted_ones_leave_at_once():
    with engine_of("prefill") as prefill, engine_of("decode") as decode:
        if psutil.Process(prefill.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] < 4096:
            pytest.skip("needs 4,096 file descriptors")
        num_files = count_files(prefill)
        senders, receivers = prepare(prefill, decode, 1400)
        submit(decode, receivers)
        wait_for(lambda: count_files(prefill) >= num_files + 1400, decode)
        for answer in receivers[1100:]:
            decode.client.send(Abort(answer.submit.rid, 0))
        wait_for(lambda: count_files(prefill) <= num_files + 1100, decode)
        submit(prefill, senders[:1100])
        assert_all_handed_off(prefill, decode, receivers[:1100])


@pytest.mark.parametrize("scarce_role", ["prefill", "decode"])
def test_handoffs_take_turns_when_file_descriptors_are_few(scarce_role, capfd):
    def start(role):
        with mock.patch.dict(os.environ, {"FAKE_ENGINE_MAX_FILES": "64"} if role == scarce_role else {}):
            return stack.enter_context(engine_of(role))

    with contextlib.ExitStack() as stack:
        prefill, decode = start("prefill"), start("decode")
        senders, receivers = prepare(prefill, decode, 200)
        submit(decode, receivers)
        submit(prefill, senders)
        assert_all_handed_off(prefill, decode, receivers)
    assert "Too many open files" not in capfd.readouterr().err
