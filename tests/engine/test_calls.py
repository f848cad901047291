"""Calls to an engine on the fake runner, from a frontend that is only a socket."""

import pytest

from engine_client import fake_engine, wait_until
from fake_runner import reference_output
from splitserve.protocol import calls
from splitserve.protocol.messages import CallRequest


@pytest.fixture(scope="module")
def engine():
    with fake_engine() as engine:
        yield engine


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [("FromTheFuture", b"\x80", "upgrade"), ("Pause", b"\x80", "retract"), ("Pause", b"cno_such_mod_x\nx\n.", "valid")],
)
def test_a_call_that_cannot_be_read_is_refused_at_once(engine, name, arguments, cause):
    assert cause in engine.client.call(CallRequest(7, name, arguments)).problem
    assert engine.client.generate([1, 2], 3).token_ids == reference_output([1, 2], 3)


def test_a_step_that_stands_still_delays_only_the_calls_that_need_the_loop(engine):
    engine.hold()
    answer = engine.client.submit([1, 2], 3)
    wait_until(lambda: engine.client.status().num_running)
    engine.client.send(CallRequest(1, "Continue", b"\x80"))
    assert engine.client.ask(calls.OpenSession("a")).call_id == 0
    engine.let_go()
    assert engine.client.next_reply().call_id == 1
    assert engine.client.finish(answer).token_ids == reference_output([1, 2], 3)
