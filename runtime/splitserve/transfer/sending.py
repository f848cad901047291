"""The end of a handoff that has the KV, from the pairing to the first token.

A prompt's sender takes memory only once its receiver has some, and then gives it back as fast as the network allows. So
it never waits for a receiver's memory while it holds its own, and the two cannot deadlock.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence

from splitserve.transfer.bootstrap import BootstrapServer
from splitserve.transfer.channel import Channel
from splitserve.transfer.exchange import Exchange, LocalEnd
from splitserve.transfer.frames import Done, HandoffError, Pages, Paired, Received, Taken, Want


async def send(exchange: Exchange, local: LocalEnd, bootstrap: BootstrapServer) -> None:
    channel, claim = await bootstrap.meet_receiver(exchange.handoff.room)
    with contextlib.closing(channel):
        own_claim = exchange.claim(local)
        if claim.kv_fingerprint != own_claim.kv_fingerprint:
            raise await channel.refuse("the KV fingerprints differ: the weights, their type or the page size do")
        if claim.tokens_digest != own_claim.tokens_digest:
            raise await channel.refuse(f"the two requests in room {claim.room} have different tokens")
        exchange.is_paired = True
        await channel.send(Paired(local.windows.descriptions))
        async with channel.kept_alive():
            want = await channel.receive(Want, after_keep_alives=True)
        exchange.on_ready()
        await _Sender(exchange, local, channel, want).run()


class _Sender:
    def __init__(self, exchange: Exchange, local: LocalEnd, channel: Channel, want: Want) -> None:
        self._exchange = exchange
        self._copier = local.copier
        self._windows = local.windows
        self._channel = channel
        self._want = want
        self._slots: deque[int] = deque()  # that the receiver has yet to take, in order

    async def run(self) -> None:
        # Listening all along, this end notices a receiver that is gone before the prompt is computed for nothing.
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send_all())
                while isinstance(await self._channel.receive(Taken, Received, after_keep_alives=True), Taken):
                    if not self._slots:
                        raise HandoffError("the peer sent Taken out of turn")
                    self._windows.give_back(self._slots.popleft())
                if not self._exchange.has_all_pages:
                    raise HandoffError("the peer sent Received out of turn")
                sending.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            for offset in self._slots:
                self._windows.give_back(offset)

    async def _send_all(self) -> None:
        exchange, is_last = self._exchange, False
        starts = self._copier.first_pages(exchange.num_tokens, self._want.first_index)
        async with self._channel.kept_alive():
            while not is_last:
                lease, is_last = await exchange.next_lease(), exchange.has_all_pages
                # A partial page goes only when no step will write to it any more.
                end, num_odd_tokens = divmod(min(lease.num_tokens, exchange.num_tokens), self._copier.page_size)
                end += is_last and num_odd_tokens > 0
                for group, page_table in enumerate(lease.page_tables):
                    await self._send_pages(group, page_table[starts[group] : end])
                    starts[group] = max(starts[group], end)
        record = b"" if exchange.handoff.is_move else lease.record
        await self._channel.send(Done(lease.next_token_id, len(record)), [memoryview(record)])

    async def _send_pages(self, group: int, page_ids: Sequence[int]) -> None:
        while page_ids:
            num_pages = await self._send_by_window(group, page_ids) or await self._send_by_socket(group, page_ids)
            self._exchange.num_sent_bytes += num_pages * self._copier.groups[group].page_bytes
            page_ids = page_ids[num_pages:]

    async def _send_by_window(self, group: int, page_ids: Sequence[int]) -> int:
        """Returns how many of them have gone: none if other receivers keep the window busy."""
        if not self._want.max_window_bytes or (offset := await self._windows.take_slot()) is None:
            return 0
        self._slots.append(offset)
        pages = await self._windows.stage(group, page_ids, offset, self._want.max_window_bytes)
        await self._channel.send(pages)
        return pages.num_pages

    async def _send_by_socket(self, group: int, page_ids: Sequence[int]) -> int:
        batch = page_ids[: self._copier.max_batch_pages(group)]
        pieces = await self._copier.run(lambda: self._copier.memory.read_pages(group, batch))
        await self._channel.send(Pages(group, len(batch)), pieces)
        return len(batch)
