"""When an idle engine accounts for its pages. That walks the whole cache, which no request should have to wait for."""

import time
from collections.abc import Callable

from splitserve.engine.inbox import Inbox

MAX_SHARE_OF_TIME = 0.01


class IdleCheck:
    def __init__(self, check: Callable[[], None], inbox: Inbox) -> None:
        self._check = check
        self._inbox = inbox
        self._due_s = 0.0

    def run_when_due(self) -> None:
        """Gives way to any work that comes before then."""
        due_in_s = self._due_s - time.monotonic()
        if due_in_s > 0 and self._inbox.is_woken_within(due_in_s):
            return
        cpu_before_s = time.thread_time()
        self._check()
        self._due_s = time.monotonic() + (time.thread_time() - cpu_before_s) / MAX_SHARE_OF_TIME
