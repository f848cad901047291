"""How many connections an engine's handoffs may have at once. The other handoffs wait their turn."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator

import psutil

from splitserve.transfer.frames import HandoffError

MAX_CONNECTIONS = 16384  # a host has about 28,000 ports from which to connect to one peer


class ConnectionBudget(asyncio.Semaphore):
    @classmethod
    def of_process(cls) -> "ConnectionBudget":
        """Half of the free file descriptors, since without any the engine could take no link and open no file."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit == resource.RLIM_INFINITY:
            return cls(MAX_CONNECTIONS)
        return cls(min((limit - psutil.Process().num_fds()) // 2, MAX_CONNECTIONS))

    @contextlib.asynccontextmanager
    async def lend(self, timeout_s: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s):
                await self.acquire()
        except TimeoutError:
            raise HandoffError(f"earlier handoffs held all connections for {timeout_s:g} s") from None
        try:
            yield
        finally:
            self.release()
