"""The engine's ROUTER socket, shared by the loop, which only sends, and the link's thread.

Sending under a lock spares each step a hop through another thread. ZMQ allows it, with one catch: its descriptor
signals changes, not states, and any call on the socket may swallow a signal. So a sender looks for input that it has
hidden, and rings a bell of its own.
"""

import selectors
import socket
import threading

import zmq
from zmq.auth.thread import ThreadAuthenticator

from splitserve.errors import StartupError
from splitserve.protocol.endpoints import tcp_endpoint
from splitserve.protocol.secret import ClusterSecret

MAX_FRAME_BYTES = 128 * 2**20  # a peer that sends more is disconnected
MAX_UNSENT_MESSAGES = 16384  # to one frontend: ten seconds of the fastest steps
CLOSE_TIMEOUT_MS = 1000

# Plain ints, as arithmetic on pyzmq's flags costs more than a send.
_DONT_WAIT = int(zmq.DONTWAIT)
_DONT_WAIT_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)


class _OnlyKey:
    """A credentials provider for pyzmq's authenticator."""

    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


class RouterSocket:
    def __init__(self, ipc_endpoint: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = 1  # fail a send instead of dropping it
        self._socket.router_handover = 1  # a frontend that reconnects takes its identity back
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.sndhwm = MAX_UNSENT_MESSAGES
        self._socket.linger = CLOSE_TIMEOUT_MS
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._bind(ipc_endpoint, "the engine's socket")
        self._lock = threading.Lock()
        self._bell, self._bell_rope = socket.socketpair()
        self._is_ringing = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket.FD, selectors.EVENT_READ)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def listen_to_peers(self, address: str, port: int, secret: ClusterSecret) -> int:
        """Open a TCP port to holders of the secret. Options apply to later binds, so the ipc endpoint stays plain."""
        self._authenticator.configure_curve_callback("*", _OnlyKey(secret.curve_keys("frontend").public))
        self._socket.curve_server = 1
        self._socket.curve_secretkey = secret.curve_keys("engine").secret
        self._socket.ipv6 = ":" in address
        self._bind(tcp_endpoint(address, port or "*"), "--engine-port")
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, identity: bytes, frame: bytes) -> bool:
        """Never blocks. False if that frontend is gone, or too far behind."""
        with self._lock:
            try:
                self._socket.send(identity, _DONT_WAIT_MORE)
                self._socket.send(frame, _DONT_WAIT)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                    raise
                return False
            finally:
                if self._has_input() and not self._is_ringing:
                    self._is_ringing = True
                    self._bell_rope.send(b"!")
        return True

    def receive(self, timeout_s: float) -> list[bytes] | None:
        """The sender's identity and its frames. None if there is nothing yet, which may be said before the timeout."""
        with self._lock:
            if self._is_ringing:
                self._is_ringing = False
                self._bell.recv(1)
            if self._has_input():
                return self._socket.recv_multipart()
        self._selector.select(timeout_s)
        return None

    def close_for_good(self) -> None:
        """Deliver what was sent, before the process exits. The lock is kept, so other threads just stop at it."""
        self._lock.acquire()
        self._socket.close()
        self._authenticator.stop()
        self._context.term()

    def _has_input(self) -> bool:
        events = self._socket.get(zmq.EVENTS)
        assert isinstance(events, int)
        return bool(events & _READABLE)

    def _bind(self, endpoint: str, name: str) -> None:
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise StartupError(f"{name}: cannot listen on {endpoint}: {error.strerror}") from None
