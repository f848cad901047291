"""The end of a handoff that will answer, from the pairing to the first token."""

import contextlib
from collections.abc import Sequence

from splitserve.scheduler.transfers import Lease
from splitserve.transfer.channel import Channel
from splitserve.transfer.exchange import Exchange, LocalEnd
from splitserve.transfer.frames import TCP, Done, Elsewhere, HandoffError, Pages, Paired, Received, Taken, Want
from splitserve.transfer.handshake import authenticate_sender
from splitserve.transfer.windows import PeerWindow


async def receive(exchange: Exchange, local: LocalEnd) -> None:
    host, port = exchange.handoff.host, exchange.handoff.port
    place = await _receive_at(host, port, exchange, local)
    if place and await _receive_at(place.host or host, place.port, exchange, local):
        raise HandoffError("the peer that was named in turn named another")


async def _receive_at(host: str, port: int, exchange: Exchange, local: LocalEnd) -> Elsewhere | None:
    channel = await Channel.connect(host, port, local.timeout_s)
    with contextlib.closing(channel):
        await authenticate_sender(channel, local.secret)
        await channel.send(exchange.claim(local))
        try:
            paired = await channel.receive(Paired, Elsewhere)
        except HandoffError as error:
            raise HandoffError(f"not paired in room {exchange.handoff.room}: {error}") from None
        if isinstance(paired, Elsewhere):
            return paired
        assert isinstance(paired, Paired)
        exchange.is_paired = True
        exchange.on_ready()
        async with channel.kept_alive(), local.windows.reach(paired.windows) as window:
            done = await _Receiver(exchange, local, channel, window).run(await exchange.next_lease())
        if exchange.num_loaded_tokens < exchange.num_tokens:
            raise HandoffError("the peer ended without all the pages")
        if not exchange.handoff.is_move:
            await _take_token(exchange, local, channel, done)
        with contextlib.suppress(HandoffError):  # all is here, whatever has become of the sender
            await channel.send(Received())
    return None


async def _take_token(exchange: Exchange, local: LocalEnd, channel: Channel, done: Done) -> None:
    if done.next_token_id is None or done.next_token_id >= local.model.vocab_size:
        raise HandoffError("the peer ended without a token of the vocabulary")
    if done.num_record_bytes != exchange.num_record_bytes:
        raise HandoffError("the two requests ask for different logprobs")
    record = bytearray(done.num_record_bytes)
    await channel.receive_into([memoryview(record)])
    exchange.next_token_id, exchange.record = done.next_token_id, bytes(record)


class _Receiver:
    def __init__(self, exchange: Exchange, local: LocalEnd, channel: Channel, window: PeerWindow | None) -> None:
        self._exchange = exchange
        self._copier = local.copier
        self._windows = local.windows
        self._channel = channel
        self._window = window

    async def run(self, lease: Lease) -> Done:
        exchange, page_size = self._exchange, self._copier.page_size
        exchange.num_loaded_tokens = min(lease.num_tokens, exchange.num_tokens)
        next_indices = self._copier.first_pages(exchange.num_tokens, lease.num_tokens // page_size)
        await self._channel.send(Want(next_indices[0], self._windows.slot_bytes if self._window else 0))
        while isinstance(frame := await self._channel.receive(Pages, Done, after_keep_alives=True), Pages):
            group, num_pages = frame.group, frame.num_pages
            page_ids = lease.page_tables[group][next_indices[group] :][:num_pages] if group < len(next_indices) else ()
            if len(page_ids) < num_pages:
                raise HandoffError(f"the peer sent {num_pages} pages of group {group}, which the request does not have")
            transport = await (self._from_socket if frame.window_offset is None else self._from_window)(frame, page_ids)
            exchange.received_bytes[transport] += num_pages * self._copier.groups[group].page_bytes
            next_indices[group] += num_pages
            exchange.num_loaded_tokens = min(min(next_indices) * page_size, exchange.num_tokens)
        assert isinstance(frame, Done)
        return frame

    async def _from_socket(self, pages: Pages, page_ids: Sequence[int]) -> str:
        if pages.num_pages > self._copier.max_batch_pages(pages.group):
            raise HandoffError(f"the peer sent {pages.num_pages} pages at once, which is more than a batch")
        landing = self._copier.memory.land_pages(pages.group, page_ids)
        await self._channel.receive_into(landing.pieces)
        await self._copier.run(landing.finish)
        return TCP

    async def _from_window(self, pages: Pages, page_ids: Sequence[int]) -> str:
        if self._window is None:
            raise HandoffError("the peer sent pages through a window that was not asked for")
        await self._windows.fetch(self._window, pages, page_ids)
        await self._channel.send(Taken())
        return self._window.transport
