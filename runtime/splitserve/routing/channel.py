"""One ZMQ connection to an engine, read from the event loop. It never reconnects: its owner opens another."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import parse_monitor_message

from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.messages import ToEngine, ToFrontend
from splitserve.protocol.secret import ClusterSecret

logger = logging.getLogger(__name__)

MAX_UNSENT_MESSAGES = 65536
MAX_MESSAGES_PER_TURN = 64  # then the loop's other work gets its turn

_REFUSED = "the handshake failed; do both sides have the same --cluster-secret-file?"
_ENDINGS: dict[int, str] = {
    zmq.EVENT_DISCONNECTED: "the connection closed",
    zmq.EVENT_CONNECT_RETRIED: "nothing listens there; without a cluster secret, an engine listens on loopback only",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: _REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: _REFUSED,
}


class Channel:
    def __init__(self, context: zmq.Context[Any], endpoint: str, secret: ClusterSecret) -> None:
        self.endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(ToFrontend)
        self._on_message: Callable[[ToFrontend], None] = lambda message: None
        self._on_end: Callable[[str], None] = lambda reason: None
        self._socket = _dealer(context, endpoint, secret)
        self._monitor = self._socket.get_monitor_socket(sum(_ENDINGS), f"inproc://monitor-{secrets.token_hex(8)}")
        self._descriptors = (self._socket.fileno(), self._monitor.fileno())
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        self._loop.call_soon(self._read_monitor)
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self._loop.call_soon(self._end, error.strerror)

    def listen(self, on_message: Callable[[ToFrontend], None], on_end: Callable[[str], None]) -> None:
        """Both are called from the loop, never from within `send` or `close`."""
        self._on_message, self._on_end = on_message, on_end
        if self._socket.closed:  # it ended under an earlier listener
            self._loop.call_soon(on_end, _ENDINGS[zmq.EVENT_DISCONNECTED])

    def send(self, message: ToEngine) -> None:
        if self._socket.closed:
            return
        try:
            self._socket.send(self._encoder.encode(message), zmq.NOBLOCK)
        except zmq.Again:
            self._loop.call_soon(self._end, "the engine does not read its messages")
        # ZMQ's descriptor signals edges, and a send can swallow the edge of a message that has just come in.
        self._loop.call_soon(self._read)

    def close(self) -> None:
        if self._socket.closed:
            return
        for descriptor in self._descriptors:
            self._loop.remove_reader(descriptor)
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=0)

    def _read(self) -> None:
        if all(self._read_one() for _ in range(MAX_MESSAGES_PER_TURN)):
            self._loop.call_soon(self._read)

    def _read_one(self) -> bool:
        if not _has_message(self._socket):
            return False
        try:
            message = self._decoder.decode(self._socket.recv(zmq.NOBLOCK))
        except UNREADABLE as error:
            logger.debug("Skipped a message from %s: %s", self.endpoint, error)
        else:
            self._on_message(message)
        return True

    def _read_monitor(self) -> None:
        if _has_message(self._monitor):
            event = parse_monitor_message(self._monitor.recv_multipart())["event"]
            # A worker that exits in good order has sent its last tokens just before.
            while self._read_one():
                pass
            self._end(_ENDINGS[event])

    def _end(self, reason: str) -> None:
        if not self._socket.closed:
            self.close()
            self._on_end(reason)


def _dealer(context: zmq.Context[Any], endpoint: str, secret: ClusterSecret) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    socket.identity = secrets.token_hex(8).encode()
    socket.sndhwm = MAX_UNSENT_MESSAGES
    # An engine sends only what was asked for, which bounds this queue. A limit would make the engine drop outputs.
    socket.rcvhwm = 0
    socket.ipv6 = endpoint.startswith("tcp://[")
    if endpoint.startswith("tcp://"):
        keys = secret.curve_keys("frontend")
        socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
        socket.curve_serverkey = secret.curve_keys("engine").public
    return socket


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return not socket.closed and bool(int(socket.get(zmq.EVENTS)) & int(zmq.POLLIN))
