"""What waits for the loop's next turn."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.protocol.messages import ToScheduler

MAX_BYTES = 256 * 2**20
OVERHEAD_BYTES = 256  # of the objects around even the smallest message


@dataclass(frozen=True)
class Lapsed:
    """A frontend has stopped sending heartbeats."""


@dataclass(frozen=True)
class Errand:
    """Work that another thread needs done on the loop's."""

    run: Callable[[], None]


Command = ToScheduler | Lapsed | Errand


class Inbox:
    """Any thread may put, and one drains. An empty inbox costs the loop no lock."""

    def __init__(self) -> None:
        self._commands: deque[tuple[bytes, Command]] = deque()
        self._num_bytes = 0
        self._lock = threading.Lock()
        self._awake = threading.Event()

    @property
    def is_full(self) -> bool:
        return self._num_bytes >= MAX_BYTES

    def put(self, frontend: bytes, command: Command, num_bytes: int = 0) -> None:
        with self._lock:
            self._commands.append((frontend, command))
            self._num_bytes += num_bytes + OVERHEAD_BYTES
        self.wake()

    def wake(self) -> None:
        """End the current `wait`, or else the next one."""
        self._awake.set()

    def is_woken_within(self, timeout_s: float) -> bool:
        """If so, the next `wait` returns at once."""
        return self._awake.wait(timeout_s)

    def wait(self) -> None:
        self._awake.wait()
        self._awake.clear()

    def drain(self) -> list[tuple[bytes, Command]]:
        if not self._commands:
            return []
        with self._lock:
            self._awake.clear()  # the turn that this begins sees all that was announced so far
            commands = list(self._commands)
            self._commands.clear()
            self._num_bytes = 0
        return commands
