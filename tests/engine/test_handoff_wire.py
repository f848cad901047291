"""The handoff protocol as docs/transfers.md describes it, spoken by hand to one engine."""

import asyncio
import contextlib
import hmac
import socket
import struct
import threading

import msgspec
import pytest
import xxhash

from engine_client import DEADLINE_S, fake_engine, wait_until
from fake_runner import VOCAB_SIZE, fake_capacity, reference_output, reference_slots
from splitserve.protocol.calls import FlushCache
from splitserve.protocol.requests import Handoff
from splitserve.transfer.copier import PageCopier

SECRET = b"the secret of this test"
NONCE = bytes(range(32))
PROMPT = list(range(38))
PAGE_BYTES = 32
KV = struct.pack("<40q", *reference_slots(PROMPT), 0, 0)


class Wire:
    def __init__(self, connection):
        connection.settimeout(DEADLINE_S)
        self.connection = connection
        self.file = connection.makefile("rb")

    def close(self):
        self.file.close()
        self.connection.close()

    def send(self, kind, payload=b"", **fields):
        body = msgspec.msgpack.encode({"type": kind, **fields})
        self.connection.sendall(struct.pack(">I", len(body)) + body + payload)

    def receive(self, kind):
        while True:
            body = self.file.read(*struct.unpack(">I", self.file.read(4)))
            assert SECRET not in body
            frame = msgspec.msgpack.decode(body)
            if frame["type"] != "KeepAlive":
                assert frame["type"] == kind
                return frame


def proof(side, nonces):
    return hmac.digest(SECRET, f"handoff/{side}\0".encode() + nonces, "sha256")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    secret_file = tmp_path_factory.mktemp("wire") / "secret"
    secret_file.write_bytes(SECRET)
    return {"cluster_secret_file": str(secret_file), "disaggregation_timeout": 300}


@pytest.fixture(scope="module")
def prefill(options):
    with fake_engine(disaggregation_mode="prefill", **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def decode(options):
    with fake_engine(disaggregation_mode="decode", **options) as engine:
        yield engine


@pytest.fixture
def to_prefill(prefill):
    with contextlib.closing(Wire(socket.create_connection(("127.0.0.1", prefill.info.bootstrap_port)))) as wire:
        yield wire


@pytest.fixture
def from_decode(decode):
    """The connection that a request on the decode engine has opened, and that request's answer."""
    assert decode.client.ask(FlushCache()).problem is None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE_S)
        handoff = Handoff(side="receive", room=7, host="127.0.0.1", port=listener.getsockname()[1])
        answer = decode.client.submit(PROMPT, 5, handoff=handoff)
        with contextlib.closing(Wire(listener.accept()[0])) as wire:
            yield wire, answer


def pair_with_decode(wire):
    wire.send("Challenge", version=1, nonce=NONCE)
    response = wire.receive("Response")
    assert response["proof"] == proof("receiver", NONCE + response["nonce"])
    wire.send("Proof", proof=proof("sender", NONCE + response["nonce"]))
    assert wire.receive("Claim")["room"] == 7
    wire.send("Paired")
    assert wire.receive("Want")["first_index"] == 0


def send_pages(wire, num_pages):
    for group in (0, 1):
        wire.send("Pages", KV[: num_pages * PAGE_BYTES], group=group, num_pages=num_pages)


def count_peer_tokens(decode, answer):
    assert decode.client.finish(answer).token_ids == reference_output(PROMPT, 5)
    return answer.cached_tokens.peer


def test_only_the_wanted_pages_are_sent_and_while_prefill_goes_on(prefill, to_prefill):
    def receive_pages(start, end):
        for group in (0, 1):
            assert to_prefill.receive("Pages") == {"type": "Pages", "group": group, "num_pages": end - start}
            assert to_prefill.file.read((end - start) * PAGE_BYTES) == KV[start * PAGE_BYTES : end * PAGE_BYTES]

    num_steps = prefill.client.status().num_steps
    prefill.hold(after_steps=1)
    send, _ = prefill.handoff()
    sent = prefill.client.submit(PROMPT, 5, handoff=send)
    nonces = to_prefill.receive("Challenge")["nonce"] + NONCE
    to_prefill.send("Response", version=1, nonce=NONCE, proof=proof("receiver", nonces))
    assert to_prefill.receive("Proof")["proof"] == proof("sender", nonces)
    digest = xxhash.xxh3_128_digest(struct.pack("<38I", *PROMPT))
    to_prefill.send("Claim", room=send.room, kv_fingerprint="fake", tokens_digest=digest)
    to_prefill.receive("Paired")
    to_prefill.send("Want", first_index=1)
    receive_pages(1, 4)
    wait_until(lambda: prefill.client.status().num_steps == num_steps + 1)
    prefill.hold(after_steps=1)
    receive_pages(4, 8)
    prefill.let_go()
    receive_pages(8, 10)
    assert [to_prefill.receive("Done")["next_token_id"]] == reference_output(PROMPT, 1)
    to_prefill.send("Received")
    assert prefill.client.finish(sent).finish.reason == "handed_off"


@pytest.mark.parametrize(("version", "side", "cause"), [(2, "receiver", "version"), (1, "sender", "secrets differ")])
def test_prefill_refuses_another_version_and_a_wrong_proof(to_prefill, version, side, cause):
    nonces = to_prefill.receive("Challenge")["nonce"] + NONCE
    to_prefill.send("Response", version=version, nonce=NONCE, proof=proof(side, nonces))
    assert cause in to_prefill.receive("Refused")["reason"]


def test_decode_tells_nothing_to_a_sender_that_cannot_prove_the_secret(decode, from_decode):
    wire, answer = from_decode
    wire.send("Challenge", version=1, nonce=NONCE)
    wire.send("Proof", proof=wire.receive("Response")["proof"])
    assert (wire.file.read(), count_peer_tokens(decode, answer)) == (b"", 0)


def test_decode_keeps_the_pages_that_came_before_the_connection_broke(decode, from_decode):
    wire, answer = from_decode
    pair_with_decode(wire)
    send_pages(wire, 3)
    wire.send("Pages", b"cut short", group=0, num_pages=2)
    wire.connection.shutdown(socket.SHUT_WR)
    assert count_peer_tokens(decode, answer) == 12


@pytest.mark.parametrize(
    ("num_pages", "kind", "fields", "num_peer_tokens"),
    [
        (2, "Done", {"next_token_id": 0}, 8),
        (10, "Done", {"next_token_id": VOCAB_SIZE}, 37),
        (2, "Pages", {"group": 0, "num_pages": 9}, 8),
        (2, "Pages", {"group": 0, "num_pages": 2**40}, 8),
        (2, "Pages", {"group": 2, "num_pages": 1}, 8),
        (2, "Paired", {}, 8),
    ],
)
def test_decode_computes_the_rest_after_a_bad_frame(decode, from_decode, num_pages, kind, fields, num_peer_tokens):
    wire, answer = from_decode
    pair_with_decode(wire)
    send_pages(wire, num_pages)
    wire.send(kind, **fields)
    assert count_peer_tokens(decode, answer) == num_peer_tokens


def test_a_cancelled_copy_ends_only_when_its_thread_has_let_go_of_the_pages():
    may_finish = threading.Event()

    async def cancel_twice():
        task = asyncio.create_task(PageCopier(None, fake_capacity().groups, 4).run(lambda: may_finish.wait(DEADLINE_S)))
        for _ in range(2):
            await asyncio.wait([task], timeout=0.05)
            task.cancel()
        await asyncio.wait([task], timeout=0.05)
        assert not task.done()
        may_finish.set()
        await asyncio.wait([task], timeout=DEADLINE_S)
        assert task.cancelled()

    asyncio.run(cancel_twice())
