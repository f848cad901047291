"""A blocking connection between two processes of one worker. Both ends prove the cluster secret first."""

import contextlib
import hmac
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from splitserve.errors import StartupError
from splitserve.protocol.secret import ClusterSecret

logger = logging.getLogger(__name__)

LENGTH_BYTES = 8
NONCE_BYTES = PROOF_BYTES = 32
HANDSHAKE_TIMEOUT_S = 30.0
MAX_HANDSHAKES = 256
ACCEPT_RETRY_S = 0.1

Address = str | tuple[str, int]  # the path of a Unix socket, or a host and a port


class PeerLostError(Exception):
    """Another process of the worker has gone. That is never the cause of a failure, only its echo."""


class Wire:
    """Any thread may send, and one receives. A wait has no deadline of its own: the hub ends a worker that hangs."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, address: Address, secret: ClusterSecret) -> "Wire":
        """Raises `StartupError` if the secrets differ."""
        with _as_loss(), contextlib.ExitStack() as on_failure:
            if isinstance(address, str):
                connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                connection.connect(address)
            else:
                connection = on_failure.enter_context(socket.create_connection(address, HANDSHAKE_TIMEOUT_S))
            wire = cls(connection)
            if not wire.prove(secret, "caller", "listener"):
                raise StartupError(f"the node at {address} has another --cluster-secret-file, or is none of ours")
            on_failure.pop_all()
        return wire

    def prove(self, secret: ClusterSecret, own_side: str, other_side: str) -> bool:
        """A proof covers its side and both nonces, so it works neither twice nor in the other direction."""
        self.socket.settimeout(HANDSHAKE_TIMEOUT_S)
        own = secrets.token_bytes(NONCE_BYTES)
        self._send([own])
        other = self._receive_bytes(NONCE_BYTES)
        self._send([secret.derive(f"rank/{own_side}", bytes(other) + own)])
        proof = self._receive_bytes(PROOF_BYTES)
        self.socket.settimeout(None)
        return hmac.compare_digest(proof, secret.derive(f"rank/{other_side}", own + other))

    def send(self, message: object, payload: Iterable[memoryview] = ()) -> None:
        """The receiver must know the payload's length from the message."""
        self.send_frame(frame_of(message), payload)

    def send_frame(self, frame: bytes, payload: Iterable[memoryview] = ()) -> None:
        self._send([frame, *payload])

    def receive(self, kind: Any) -> Any:
        length = int.from_bytes(self._receive_bytes(LENGTH_BYTES))
        return msgspec.msgpack.decode(self._receive_bytes(length), type=kind)

    def receive_into(self, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            while piece:
                with _as_loss():
                    num_bytes = self.socket.recv_into(piece)
                if not num_bytes:
                    raise PeerLostError("the connection closed")
                piece = piece[num_bytes:]

    def hang_up(self) -> None:
        """Also ends another thread's wait."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _send(self, pieces: Iterable[bytes | memoryview]) -> None:
        with self._sending, _as_loss():
            for piece in pieces:
                self.socket.sendall(piece)

    def _receive_bytes(self, num_bytes: int) -> bytearray:
        buffer = bytearray(num_bytes)
        self.receive_into([memoryview(buffer)])
        return buffer


class WireListener:
    """Calls `serve` on a thread of its own for each caller that has the secret."""

    def __init__(self, address: Address, secret: ClusterSecret, serve: Callable[[Wire], None]) -> None:
        if isinstance(address, str):
            self._socket = socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
            self.address: Address = address
        else:
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            self._socket = socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address[0] == "::"
            )
            self.address = address[0], self._socket.getsockname()[1]
        self._secret, self._serve = secret, serve
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._closed = threading.Event()
        threading.Thread(target=self._accept_all, name="wire-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept_all(self) -> None:
        with self._socket:
            while not self._closed.is_set() and self._handshakes.acquire():
                try:
                    connection, _ = self._socket.accept()
                except OSError:
                    self._handshakes.release()
                    self._closed.wait(ACCEPT_RETRY_S)
                else:
                    threading.Thread(target=self._welcome, args=(connection,), name="wire", daemon=True).start()

    def _welcome(self, connection: socket.socket) -> None:
        try:
            wire = Wire(connection)
            is_trusted = wire.prove(self._secret, "listener", "caller")
        except (PeerLostError, OSError):
            connection.close()
            return
        finally:
            self._handshakes.release()
        if is_trusted:
            self._serve(wire)
        else:
            logger.warning("Turned away a caller that does not have this worker's --cluster-secret-file")
            connection.close()


def frame_of(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


@contextlib.contextmanager
def _as_loss() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerLostError(error.strerror or str(error)) from None
