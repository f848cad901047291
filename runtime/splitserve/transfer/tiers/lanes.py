"""Work that may block runs on threads, and what follows from it runs on the scheduler's."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")


class Sequels:
    """What waits for the scheduler's thread."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._waiting: deque[Callable[[], None]] = deque()

    def add(self, sequel: Callable[[], None]) -> None:
        self._waiting.append(sequel)
        self._wake()

    def run(self) -> None:
        for _ in range(len(self._waiting)):
            self._waiting.popleft()()


class Lane:
    """Its threads are daemons, since a dead disk can hold one for good. Its callers bound its queue."""

    def __init__(self, name: str, num_threads: int, sequels: Sequels) -> None:
        self._sequels = sequels
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        for _ in range(num_threads):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, work: Callable[[], Result], then: Callable[[Result | Exception], None]) -> None:
        def job() -> None:
            outcome: Result | Exception
            try:
                outcome = work()
            except Exception as error:  # a tier only saves time, so nothing that goes wrong in it ends the engine
                outcome = error
            self._sequels.add(partial(then, outcome))

        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            self._jobs.get()()
