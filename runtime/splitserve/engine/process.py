"""An engine, or one rank of one, as its parent sees it. Importing this loads no torch."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile

import msgspec

from splitserve.distributed.wire import Address
from splitserve.engine.lifeline import Launch, Report, encode_line
from splitserve.errors import StartupError
from splitserve.options import ServeOptions

ENTRY_MODULE = "splitserve.engine.main"
STOP_TIMEOUT_S = 5.0


class EngineProcess:
    """Starts an engine and returns at once. The engine ignores SIGINT and SIGTERM, and ends when this process does."""

    def __init__(self, options: ServeOptions, *, serve_peers: bool, rank: int = 0, hub: Address | None = None) -> None:
        self._launch = Launch(options, tempfile.mkdtemp(prefix="splitserve-"), serve_peers, os.getpid(), rank, hub)
        self._report = b""
        self._lifeline, far_end = socket.socketpair()
        with far_end:
            command = [sys.executable, "-P", "-m", ENTRY_MODULE, str(far_end.fileno())]
            self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])
            self._lifeline.sendall(encode_line(self._launch))

    @property
    def endpoint(self) -> str:
        return self._launch.endpoint

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def wait_ready(self, timeout_s: float) -> int | None:
        """Block until the engine serves, and return its TCP port if it serves peers. `stop` ends the wait."""
        try:
            self._lifeline.settimeout(timeout_s)
            while not self._report.endswith(b"\n") and (data := self._lifeline.recv(4096)):
                self._report += data
        except (TimeoutError, BlockingIOError):
            raise StartupError(f"the engine was not ready after {timeout_s:g} s") from None
        except OSError:
            pass  # it died, or was stopped, before it had read its options
        if not self._report.endswith(b"\n"):
            self.stop()
            code = self._child.returncode
            ending = "was killed, perhaps for lack of memory," if code == -9 else describe_exit(code)
            raise StartupError(f"the engine {ending} while starting")
        report = msgspec.json.decode(self._report, type=Report)
        if report.error is not None:
            self.stop()
            raise StartupError(report.error)
        return report.engine_port

    def stop(self) -> None:
        """End the engine now, whatever it is doing. Safe to call twice."""
        if self.exit_code is None:
            try:
                self._lifeline.shutdown(socket.SHUT_RDWR)
                self._child.wait(STOP_TIMEOUT_S)
            except (OSError, subprocess.TimeoutExpired):
                self._child.kill()
                self._child.wait()
        self._lifeline.close()
        shutil.rmtree(self._launch.folder, ignore_errors=True)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
