"""One TCP connection between two engines: frames and raw bytes, with a deadline on every wait."""

import asyncio
import contextlib
import itertools
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

import msgspec

from splitserve.protocol.decoding import UNREADABLE
from splitserve.transfer.frames import MAX_FRAME_BYTES, AnyFrame, Frame, HandoffError, KeepAlive, Refused

LENGTH_BYTES = 4
MAX_KEEP_ALIVE_INTERVAL_S = 1.0
CUT_OFF_S = 8  # with no word from the peer's kernel, which answers however busy its process is
MAX_PIECES_PER_CALL = 256

Expected = TypeVar("Expected", bound=Frame)


class Channel:
    def __init__(
        self, connection: socket.socket, timeout_s: float, on_close: Callable[[], None] = lambda: None
    ) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # it is reset already, which its first use reports
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CUT_OFF_S)
        self._socket = connection
        self._timeout_s = timeout_s
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._send_lock = asyncio.Lock()

    @classmethod
    async def connect(cls, host: str, port: int, timeout_s: float) -> "Channel":
        patience_s = min(timeout_s, CUT_OFF_S)
        try:
            async with asyncio.timeout(patience_s):
                return cls(await _connect(host, port), timeout_s)
        except TimeoutError:
            raise HandoffError(f"{host!r} did not answer on port {port} in {patience_s:g} s") from None
        except (OSError, ValueError) as error:
            raise HandoffError(f"cannot connect to {host!r} on port {port}: {error}") from None

    def close(self) -> None:
        # A cancelled wait unregisters only on the loop's next turn, when another socket may have this descriptor.
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._on_close()

    def watch(self, on_stir: Callable[[], None]) -> None:
        """Call `on_stir` when the peer sends anything or hangs up. Nothing may be received until `unwatch`."""
        self._loop.add_reader(self._socket, on_stir)

    def unwatch(self) -> None:
        self._loop.remove_reader(self._socket)

    async def send(self, frame: Frame, payload: Iterable[memoryview] = ()) -> None:
        body = msgspec.msgpack.encode(frame)
        async with self._send_lock:
            await self._move([memoryview(len(body).to_bytes(LENGTH_BYTES) + body), *payload], is_sending=True)

    async def refuse(self, reason: str) -> HandoffError:
        """Tell the peer why this ends, if it still listens. Returns the error to raise on this side."""
        with contextlib.suppress(HandoffError):
            await self.send(Refused(reason))
        return HandoffError(reason)

    async def receive(self, *expected: type[Expected], after_keep_alives: bool = False) -> Expected:
        frame = await self._receive_frame()
        while after_keep_alives and isinstance(frame, KeepAlive):
            frame = await self._receive_frame()
        if isinstance(frame, Refused):
            raise HandoffError(f"the peer refused: {frame.reason!r}")
        if not isinstance(frame, expected):
            raise HandoffError(f"the peer sent {type(frame).__name__} out of turn")
        return frame

    async def receive_into(self, pieces: Iterable[memoryview]) -> None:
        await self._move(pieces, is_sending=False)

    @contextlib.asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Show the peer that this end is only queued or slow, not dead."""
        task = asyncio.create_task(self._send_keep_alives())
        try:
            yield
            async with self._send_lock:  # so that no frame is cut in two
                task.cancel()
        finally:
            task.cancel()

    async def _send_keep_alives(self) -> None:
        with contextlib.suppress(HandoffError):  # whoever is receiving reports the broken connection
            while True:
                await asyncio.sleep(min(self._timeout_s / 4, MAX_KEEP_ALIVE_INTERVAL_S))
                await self.send(KeepAlive())

    async def _receive_frame(self) -> Frame:
        length = int.from_bytes(await self._receive_bytes(LENGTH_BYTES))
        if length > MAX_FRAME_BYTES:
            raise HandoffError(f"the peer sent a frame of {length} bytes, and the limit is {MAX_FRAME_BYTES}")
        try:
            frame: Frame = msgspec.msgpack.decode(await self._receive_bytes(length), type=AnyFrame)
        except UNREADABLE:
            raise HandoffError("the peer sent a frame that is not of this protocol") from None
        return frame

    async def _receive_bytes(self, num_bytes: int) -> bytearray:
        buffer = bytearray(num_bytes)
        await self.receive_into([memoryview(buffer)])
        return buffer

    async def _move(self, pieces: Iterable[memoryview], *, is_sending: bool) -> None:
        """Many pieces go in one call, so pages need not be copied together first."""
        left = deque(filter(None, pieces))
        while left:
            batch = itertools.islice(left, MAX_PIECES_PER_CALL)
            try:
                num_bytes = self._socket.sendmsg(batch) if is_sending else self._socket.recvmsg_into(batch)[0]
            except BlockingIOError:
                await self._wait_for_socket(is_sending=is_sending)
                continue
            except OSError as error:
                raise HandoffError(f"the connection broke: {error.strerror}") from None
            if not num_bytes:
                raise HandoffError("the peer closed the connection")
            while left and num_bytes >= len(left[0]):
                num_bytes -= len(left.popleft())
            if num_bytes:
                left[0] = left[0][num_bytes:]

    async def _wait_for_socket(self, *, is_sending: bool) -> None:
        """Any progress ends the wait, so a slow network is not taken for a dead one."""
        loop, is_ready = self._loop, asyncio.Event()
        add, remove = (loop.add_writer, loop.remove_writer) if is_sending else (loop.add_reader, loop.remove_reader)
        add(self._socket, is_ready.set)
        try:
            async with asyncio.timeout(self._timeout_s):
                await is_ready.wait()
        except TimeoutError:
            raise HandoffError(f"the peer was silent for {self._timeout_s:g} s") from None
        finally:
            if self._socket.fileno() >= 0:
                remove(self._socket)


async def _connect(host: str, port: int) -> socket.socket:
    if not 0 < port < 2**16:
        raise ValueError("no such port")
    loop = asyncio.get_running_loop()
    failure = OSError("the name has no address")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:  # a name, which takes a thread to look up
        addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, protocol, _, address in addresses:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(family, kind, protocol))
            on_failure.callback(loop.remove_writer, connection)
            connection.setblocking(False)
            try:
                await loop.sock_connect(connection, address)
            except OSError as error:
                failure = error
                continue
            on_failure.pop_all()
            return connection
    raise failure
