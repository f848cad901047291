"""Counts what goes wrong with a store, and says when it is better left alone."""

import errno
import logging
import time

from splitserve.credentials import hide_credentials
from splitserve.transfer.tiers.records import DamagedError

logger = logging.getLogger(__name__)

REST_S = 5.0
LOG_INTERVAL_S = 30.0


class Faults:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(("damaged", "full", "error", "timeout", "backlog"), 0)
        self._rests_until_s = self._next_log_at_s = time.monotonic()

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until_s

    def rest(self) -> None:
        self._rests_until_s = time.monotonic() + REST_S

    def note(self, error: Exception) -> None:
        self.counts[_fault_of(error)] += 1
        if time.monotonic() >= self._next_log_at_s:
            self._next_log_at_s = time.monotonic() + LOG_INTERVAL_S
            logger.warning("KV storage has failed, which only costs cache hits: %s", hide_credentials(str(error)))


def _fault_of(error: Exception) -> str:
    match error:
        case DamagedError():
            return "damaged"
        case TimeoutError():
            return "timeout"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return "full"
    return "error"
