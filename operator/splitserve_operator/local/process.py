"""One worker or router as a child process, with its output prefixed."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from splitserve.progress import has_terminal, take_relayed, terminal_bars


class Process:
    def __init__(self, label: str, argv: list[str], env: dict[str, str], port: int, state_folder: Path) -> None:
        self.label = label
        self.url = f"http://127.0.0.1:{port}"
        self.started_s = time.monotonic()
        self.is_ready = False
        self.has_ended = False
        self._last_line = ""
        self._error_prefix = f"splitserve {argv[0]}: "
        # A session of its own keeps the terminal's Ctrl-C from it, and lets one signal reach all that it started.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "splitserve_operator.local.tether", str(state_folder), *argv],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",  # text mode also makes a line of each redraw of a progress bar
            start_new_session=True,
        )
        self._forwarder = threading.Thread(target=self._forward_output, daemon=True)
        self._forwarder.start()

    @property
    def cause_of_end(self) -> str:
        code = self._child.returncode
        if code < 0:
            return f"killed by signal {-code} ({signal.strsignal(-code)})"
        return self._last_line.removeprefix(self._error_prefix) if code else "it was told to stop"

    def refresh(self, http: httpx.Client) -> None:
        if self.has_ended:
            return
        if self._child.poll() is not None:
            self.kill()
        elif not self.is_ready:
            with contextlib.suppress(httpx.TransportError):
                self.is_ready = http.get(f"{self.url}/ready").is_success

    def terminate(self) -> None:
        self._child.terminate()

    def kill(self) -> None:
        """End the process and whatever it left behind."""
        if self.has_ended:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a zombie
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._forwarder.join(timeout=5)
        assert self._child.stdin is not None
        self._child.stdin.close()
        self.is_ready, self.has_ended = False, True

    def _forward_output(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as output:
            for raw_line in output:
                line, reading = take_relayed(raw_line.rstrip())
                if line:
                    self._last_line = line
                    say(self.label, line)
                if reading:
                    with contextlib.suppress(OSError):
                        terminal_bars().show(reading, _margin(self.label))
        if has_terminal():
            with contextlib.suppress(OSError):
                terminal_bars().remove(_margin(self.label))


def _margin(label: str) -> str:
    return f"{label:<9} | "


def say(label: str, line: str) -> None:
    # If nobody reads our output any more, the children's must still be drained or they would block.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{_margin(label)}{line}\n")
