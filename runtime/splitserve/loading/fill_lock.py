"""Lets one process at a time, on any machine, write to a model's folder in a shared cache."""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from splitserve.errors import StartupError

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.2
HEARTBEAT_INTERVAL_S = 5.0
SILENCE_TIMEOUT_S = 300.0  # well above the minute for which NFS clients keep a file's old times


@contextlib.contextmanager
def fill_lock(path: Path) -> Iterator[bool]:
    """Yields False on a file system that has no locks. The kernel frees the lock of a process that dies."""
    with path.open("a") as file:
        is_locked = _acquire(path, file.fileno())
        is_done = threading.Event()
        heartbeat = threading.Thread(target=_beat, args=(file.fileno(), is_done), name="fill-lock", daemon=True)
        heartbeat.start()
        try:
            yield is_locked
        finally:
            is_done.set()
            heartbeat.join()


def _acquire(path: Path, descriptor: int) -> bool:
    """A download may take hours, so the deadline is on the holder's silence. No two machines' clocks are compared."""
    last_beat, deadline = None, 0.0
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError as error:
            logger.warning("Cannot lock %s (%s), so other processes may download the same files", path, error.strerror)
            return False
        else:
            return True
        if last_beat is None:
            logger.info("Waiting for another process, which is filling %s", path.parent)
        if (beat := os.fstat(descriptor).st_mtime_ns) != last_beat:
            last_beat, deadline = beat, time.monotonic() + SILENCE_TIMEOUT_S
        if time.monotonic() > deadline:
            raise StartupError(f"the process that locks {path} has been silent for {SILENCE_TIMEOUT_S:g} s; end it")
        time.sleep(POLL_INTERVAL_S)


def _beat(descriptor: int, is_done: threading.Event) -> None:
    while not is_done.wait(HEARTBEAT_INTERVAL_S):
        with contextlib.suppress(OSError):
            os.utime(descriptor)
