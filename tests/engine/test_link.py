"""An engine and its frontends, on the fake runner."""

import random
import socket
from pathlib import Path

import msgspec
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from engine_client import DEADLINE_S, Client, fake_engine, wait_until
from fake_runner import reference_output
from servers import listening_addresses
from splitserve.engine.router_socket import MAX_FRAME_BYTES, MAX_UNSENT_MESSAGES
from splitserve.protocol.calls import FlushCache
from splitserve.protocol.messages import Abort, FetchFrontend, Hello
from splitserve.protocol.secret import ClusterSecret

PROMPT = list(range(1, 22))
INERT_PICKLE = b"cno_such_mod_x\nname\n."


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("link")
    (folder / "secret").write_text("a secret of some length")
    (folder / "template").write_text("{{ messages }} ø", encoding="utf-8")
    files = {"cluster_secret_file": str(folder / "secret"), "chat_template": str(folder / "template")}
    with fake_engine(disaggregation_mode="prefill", replica_slot=3, **files) as engine:
        yield engine


@pytest.fixture(autouse=True)
def _survives(engine):
    yield
    engine.client.wait_until_clean()
    assert engine.client.generate(PROMPT, 3).token_ids == reference_output(PROMPT, 3)


def test_an_engine_tells_who_it_is_and_what_its_frontend_needs(engine):
    bundle = engine.client.call(FetchFrontend())
    assert (engine.info.role, engine.info.dp_rank, engine.info.max_total_num_tokens) == ("prefill", 3, 4096)
    assert bundle.files == {"chat_template.jinja": "{{ messages }} ø".encode()}
    assert bundle.options.served_model_name.endswith("/fake")


def test_only_its_own_user_can_reach_an_engines_unix_socket(engine):
    path = Path(engine.process.endpoint.removeprefix("ipc://"))
    assert (path.is_socket(), path.parent.stat().st_mode & 0o777) == (True, 0o700)


def test_a_holder_of_the_secret_is_served_over_tcp(engine):
    with Client(f"tcp://127.0.0.1:{engine.port}", engine.secret) as client:
        assert client.generate(PROMPT, 9).token_ids == reference_output(PROMPT, 9)


@pytest.mark.parametrize("lacks", ["curve", "the secret", "the client key"])
def test_anyone_else_is_refused_over_tcp(engine, lacks):
    secret, options = {
        "curve": (None, {}),
        "the secret": (ClusterSecret(b"another secret entirely"), {}),
        "the client key": (
            engine.secret,
            dict(zip(["curve_publickey", "curve_secretkey"], zmq.curve_keypair(), strict=True)),
        ),
    }[lacks]
    with Client("inproc://not-yet", secret, **options) as client:
        monitor = client.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        client.socket.connect(f"tcp://127.0.0.1:{engine.port}")
        with monitor:
            assert monitor.poll(DEADLINE_S * 1000)
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            client.socket.disable_monitor()


def test_garbage_and_unknown_messages_are_skipped(engine):
    frames = [
        b"",
        random.Random(0).randbytes(64),
        INERT_PICKLE,
        msgspec.msgpack.encode({"type": "FromTheFuture"}),
        msgspec.msgpack.encode({"type": "Submit", "rid": 5}),
        b"\x83\xa4type\xa5Abort\xa3rid\xa1\xff\xa7attempt\x00",  # not UTF-8
        b"\x82\xa4type\xa5Hello\xa1x" + b"\x91" * 100_000,  # nested deeper than any stack
    ]
    for frame in frames:
        engine.client.socket.send(frame)
    engine.client.socket.send_multipart([b"two", b"frames"])
    assert engine.client.call(Hello(1)) == engine.info


@pytest.mark.parametrize("garbage", [random.Random(0).randbytes(64), INERT_PICKLE])
def test_garbage_on_the_tcp_ports_gets_the_connection_closed(engine, garbage):
    for port in (engine.port, engine.info.bootstrap_port):
        with socket.create_connection(("127.0.0.1", port), DEADLINE_S) as connection:
            connection.sendall(garbage)
            assert len(read_to_end(connection)) < 100  # a greeting, and no more


def read_to_end(connection):
    received = b""
    try:
        while data := connection.recv(4096):
            received += data
    except ConnectionResetError:
        pass
    return received


def test_an_oversized_frame_gets_its_sender_disconnected(engine):
    with Client(engine.process.endpoint) as client, client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        client.socket.send(bytes(MAX_FRAME_BYTES + 1), copy=False)
        assert monitor.poll(DEADLINE_S * 1000)
        client.socket.disable_monitor()


def test_without_a_secret_the_tcp_ports_stay_on_loopback():
    with fake_engine(host="0.0.0.0", disaggregation_mode="prefill") as engine:
        listeners = listening_addresses(engine.process)
        assert listeners == {("127.0.0.1", engine.port), ("127.0.0.1", engine.info.bootstrap_port)}


def test_a_step_that_stands_still_shows_in_the_status_that_keeps_coming(engine):
    engine.hold()
    answer = engine.client.submit(PROMPT, 2)
    wait_until(lambda: engine.client.status().stalled_s > 0.3)
    assert engine.client.status().num_running == 1
    engine.let_go()
    engine.client.finish(answer)
    wait_until(lambda: engine.client.status().stalled_s == 0)


def test_two_frontends_may_use_the_same_id_and_abort_only_their_own(engine):
    engine.hold()
    with Client(engine.process.endpoint) as other:
        kept, aborted = engine.client.submit(PROMPT, 40, rid="same"), other.submit(PROMPT, 40, rid="same")
        other.send(Abort("same", 0))
        other.status()
        engine.let_go()
        assert other.finish(aborted).finish.reason == "abort"
    assert engine.client.finish(kept).token_ids == reference_output(PROMPT, 40)


def test_the_cache_is_flushed_only_when_idle(engine):
    waiting = engine.client.submit(PROMPT, 1, handoff=engine.handoff()[0])
    assert "has requests" in engine.client.ask(FlushCache()).problem
    engine.client.send(Abort(waiting.submit.rid, 0))
    engine.client.generate(PROMPT, 20, stop_token_ids=reference_output(PROMPT, 1))
    assert engine.client.ask(FlushCache()).problem is None
    assert engine.client.generate(PROMPT, 1).cached_tokens.device == 0


def test_a_frontend_that_stops_its_heartbeats_loses_its_requests_and_is_told(engine):
    with Client(engine.process.endpoint) as silent:
        answer = silent.submit(PROMPT, 1, handoff=engine.handoff()[0])
        wait_until(lambda: engine.client.status().num_queued)
        engine.client.wait_until_clean()
        finish = silent.finish(answer).finish
    assert (finish.status_code, "heartbeat" in finish.message) == (503, True)


def test_a_frontend_that_does_not_read_holds_up_nobody_and_finds_out_what_it_missed(engine):
    with Client(engine.process.endpoint, rcvhwm=1) as slow:
        # Replies fill the engine's queue for this frontend, as the outputs of many steps would.
        for _ in range(2 * MAX_UNSENT_MESSAGES):
            slow.send(Hello(1))
        num_steps = engine.client.status().num_steps
        answer = slow.submit(PROMPT, 4000)
        wait_until(lambda: engine.client.status().num_steps > num_steps)
        engine.client.wait_until_clean()
        finish = slow.finish(answer).finish
    assert (finish.status_code, "deliver" in finish.message) == (503, True)
    assert engine.client.status().num_steps < num_steps + 4000
