"""Moves pages between engines' windows, over whichever transport works for the pair.

The receiver reads, so no engine ever writes to another's memory. A sender may reuse its window as soon as it gives up
on a handoff, and a transport may finish a read that was given up, so every batch is held to the sender's checksum.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from splitserve.cache.groups import CacheGroup
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.frames import HandoffError, Pages
from splitserve.transfer.memory import Window
from splitserve.transfer.transports.seam import Source, Transport, TransportError

logger = logging.getLogger(__name__)

SLOTS_EACH_WAY = 2
NUM_SLOTS = 2 * SLOTS_EACH_WAY
MAX_WINDOW_BYTES = 2**30  # a batch costs about 2 ms whatever its size, so a long prompt must take few
POOL_BYTES_PER_WINDOW_BYTE = 16
SLOT_ALIGNMENT = 256
SLOT_WAIT_S = 0.5  # then a sender uses its socket, so that a frozen receiver holds up no other
MAX_FAILURES_IN_A_ROW = 3
IDLE_S = 30.0  # a mapping keeps a dead peer's window allocated for this long
RETRY_S = 300.0  # after which a transport that has failed for a pair is tried again
SWEEP_INTERVAL_S = 5.0


def window_bytes(groups: Sequence[CacheGroup]) -> int:
    pool_bytes = sum(group.num_pages * group.page_bytes for group in groups)
    slot_bytes = min(pool_bytes // POOL_BYTES_PER_WINDOW_BYTE, MAX_WINDOW_BYTES) // NUM_SLOTS
    slot_bytes = max(slot_bytes, *(group.page_bytes for group in groups))
    return NUM_SLOTS * -(-slot_bytes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT


@dataclass(eq=False)
class PeerWindow:
    """One peer's window, as one transport reaches it."""

    transport: str
    source: asyncio.Task[Source | None]  # None if it cannot
    num_users: int = 0
    num_failures: int = 0  # in a row
    changed_at: float = field(default_factory=time.monotonic)

    @property
    def is_given_up(self) -> bool:
        return self.num_failures >= MAX_FAILURES_IN_A_ROW or (self.source.done() and self.source.result() is None)


class Windows:
    """With no transport there is no window, and all pages go over the handoff's socket."""

    def __init__(self, copier: PageCopier, window: Window | None, transports: Sequence[Transport]) -> None:
        self.descriptions = {transport.name: transport.describe() for transport in transports}
        self._copier = copier
        self._window = window
        self._transports = transports
        self.slot_bytes = window.num_bytes // NUM_SLOTS if window else 0
        self._outgoing: asyncio.Queue[int] = asyncio.Queue()  # the offsets of free slots
        self._incoming: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(SLOTS_EACH_WAY if window else 0):
            self._outgoing.put_nowait(slot * self.slot_bytes)
            self._incoming.put_nowait((SLOTS_EACH_WAY + slot) * self.slot_bytes)
        self.fallback = ""  # the latest reason why a peer's KV did not come by the best transport
        self._peers: dict[tuple[str, bytes], PeerWindow] = {}

    async def take_slot(self) -> int | None:
        """The offset of a slot to send from, which the caller gives back. None if none comes free."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SLOT_WAIT_S):
                return await self._outgoing.get()
        return None

    def give_back(self, offset: int) -> None:
        self._outgoing.put_nowait(offset)

    async def stage(self, group: int, page_ids: Sequence[int], offset: int, max_bytes: int) -> Pages:
        """Put the first of these pages in a slot."""
        window = self._window
        assert window is not None
        batch = page_ids[: max(min(self.slot_bytes, max_bytes) // self._copier.groups[group].page_bytes, 1)]
        return Pages(group, len(batch), offset, await self._copier.run(lambda: window.stage(group, batch, offset)))

    @contextlib.asynccontextmanager
    async def reach(self, descriptions: Mapping[str, bytes]) -> AsyncIterator[PeerWindow | None]:
        """A sender's window by the first transport that works, which stays open until the block ends."""
        if not self._transports:
            self.fallback = "the receiver has no other transport"
        for transport in self._transports:
            if (description := descriptions.get(transport.name)) is None:
                self.fallback = f"the sender does not offer {transport.name}"
                continue
            if (peer := self._peers.get((transport.name, description))) is None:
                source = asyncio.create_task(self._connect(transport, description))
                peer = self._peers[transport.name, description] = PeerWindow(transport.name, source)
            if peer.is_given_up:
                continue
            peer.num_users += 1
            try:
                if await asyncio.shield(peer.source) is not None:
                    yield peer
                    return
            finally:
                peer.num_users, peer.changed_at = peer.num_users - 1, time.monotonic()
        yield None

    async def fetch(self, peer: PeerWindow, pages: Pages, page_ids: Sequence[int]) -> None:
        """Into the pool."""
        window, source, remote_offset = self._window, peer.source.result(), pages.window_offset
        assert window is not None
        assert source is not None
        assert remote_offset is not None
        num_bytes = pages.num_pages * self._copier.groups[pages.group].page_bytes
        if num_bytes > self.slot_bytes:
            raise HandoffError(f"the peer sent {pages.num_pages} pages at once, which is more than a batch")
        offset = await self._incoming.get()  # its holder has a deadline

        def copy() -> None:
            source.read(remote_offset, offset, num_bytes)
            if window.unstage(pages.group, page_ids, offset) != pages.checksum:
                raise TransportError("the pages changed on their way")

        try:
            await self._copier.run(copy)
            peer.num_failures = 0
        except TransportError as error:
            peer.num_failures += 1
            if peer.is_given_up:
                self.fallback = f"{peer.transport} keeps failing"
            raise HandoffError(f"{peer.transport}: {error}") from None
        finally:
            self._incoming.put_nowait(offset)

    async def close_unused(self) -> NoReturn:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_S)
            for key, peer in list(self._peers.items()):
                if peer.num_users or not peer.source.done():
                    continue
                if time.monotonic() - peer.changed_at > (RETRY_S if peer.is_given_up else IDLE_S):
                    del self._peers[key]
                    if source := peer.source.result():
                        with contextlib.suppress(TransportError):  # it has forgotten a dead peer by itself
                            await self._copier.run(source.close)
                        logger.info("Closed a peer's window, which %s had not read for a while", peer.transport)

    async def _connect(self, transport: Transport, description: bytes) -> Source | None:
        try:
            source = await self._copier.run(lambda: transport.connect(description))
        except TransportError as error:
            logger.info("A peer's KV cannot come by %s: %s", transport.name, error)
            self.fallback = f"{transport.name} does not reach the sender: {error}"
            return None
        logger.info("A peer's KV comes by %s", transport.name)
        return source
