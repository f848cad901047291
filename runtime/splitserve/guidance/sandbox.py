"""Compiles each grammar in a process of its own, since a thread that is inside a library cannot be stopped.

That also keeps a compiler's crash, and its memory, out of the engine. `sandbox_main.py` is the other end.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from typing import Any

import msgspec

from splitserve.guidance.errors import GuideError
from splitserve.guidance.sandbox_wire import LENGTH, Compiled, Failed, Job, Setup, Started, frame
from splitserve.guidance.vocabulary import Vocabulary

ENTRY_MODULE = "splitserve.guidance.sandbox_main"
# A fork has no thread pools, and its size tells what it has allocated only while malloc keeps one arena.
ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1")


class Sandbox:
    """Starts at once, and ends with `close` or with this process."""

    def __init__(self, setup: Setup) -> None:
        self._control, far_end = socket.socketpair()
        self._control.setblocking(False)
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", ENTRY_MODULE, str(far_end.fileno()), msgspec.json.encode(setup).decode()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        """Once it has started. A dying process closes its sockets some time before it can be waited for."""
        try:
            return self._process.poll() is None and self._control.recv(1, socket.MSG_PEEK) != b""
        except BlockingIOError:
            return True
        except OSError:
            return False

    async def wait_started(self) -> Vocabulary:
        match await _receive(self._control, Started | Failed):
            case Started(vocabulary):
                return vocabulary
            case Failed(message):
                raise GuideError(f"grammars do not work with this model's tokenizer: {message}")
        raise GuideError("the grammar compiler ended while starting", 503)

    async def compile(self, job: Job) -> Compiled | None:
        """None if it ran out of CPU time or memory, or crashed. Cancelling this ends the compilation's process."""
        connection, far_end = socket.socketpair()
        connection.setblocking(False)
        with connection, contextlib.suppress(ConnectionError):
            with far_end:
                socket.send_fds(self._control, [b"\0"], [far_end.fileno()])
            await asyncio.get_running_loop().sock_sendall(connection, frame(job))
            match await _receive(connection, Compiled | Failed):
                case Compiled() as compiled:
                    return compiled
                case Failed(message):
                    raise GuideError(message)
        return None

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._control.close()


async def _receive(connection: socket.socket, expected: Any) -> Any:
    """The only message that comes this way, or None if the other end is gone."""
    data = bytearray()
    while len(data) < LENGTH.size or len(data) < LENGTH.size + LENGTH.unpack_from(data)[0]:
        if not (chunk := await asyncio.get_running_loop().sock_recv(connection, 2**20)):
            return None
        data += chunk
    return msgspec.msgpack.decode(memoryview(data)[LENGTH.size :], type=expected)
