"""A thread for writes that no request may wait for. When it falls too far behind, further ones are dropped."""

import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 256 * 2**20
CLOSE_TIMEOUT_S = 10.0


class LogWriter:
    def __init__(self, max_backlog_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._max_backlog_bytes = max_backlog_bytes
        self._writes: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        # Each number is changed by one thread alone.
        self._num_taken_bytes = self._num_refused = 0
        self._num_done_bytes = self._num_failed = 0
        self._thread = threading.Thread(target=self._run, name="splitserve-request-log", daemon=True)
        self._thread.start()

    @property
    def num_lost(self) -> int:
        return self._num_refused + self._num_failed

    def submit(self, write: Callable[[], None], num_bytes: int) -> None:
        """`num_bytes` is what `write` keeps alive. With no backlog, any size is taken."""
        backlog_bytes = self._num_taken_bytes - self._num_done_bytes
        if backlog_bytes and backlog_bytes + num_bytes > self._max_backlog_bytes:
            self._num_refused += 1
            return
        self._num_taken_bytes += num_bytes
        self._writes.put((write, num_bytes))

    def close(self) -> None:
        """Blocks until the backlog is written, or for `CLOSE_TIMEOUT_S`."""
        self._writes.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        last_problem = None
        for write, num_bytes in iter(self._writes.get, None):
            try:
                write()
            except Exception as error:  # a full disk, or parameters that are nested too deeply
                self._num_failed += 1
                if (problem := getattr(error, "strerror", None) or type(error).__name__) != last_problem:
                    logger.warning("Records of requests are being lost: %s", error)
                last_problem = problem
            self._num_done_bytes += num_bytes
