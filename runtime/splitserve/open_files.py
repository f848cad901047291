"""The limit on a process's descriptors. Each stream and each queued handoff holds one, and 1,024 is the usual limit."""

import contextlib
import resource


def allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
