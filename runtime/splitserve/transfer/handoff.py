"""The two ends of a handoff, from their pairing to the first token.

The sender takes memory only once its receiver has some, and then gives it back as fast as the network allows. So a
sender never waits for a receiver's memory while it holds its own, and the two cannot deadlock.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from splitserve.protocol.messages import Handoff, ModelInfo
from splitserve.protocol.secret import ClusterSecret
from splitserve.scheduler.transfers import Lease
from splitserve.transfer.bootstrap import BootstrapServer
from splitserve.transfer.channel import Channel
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.frames import Claim, Done, HandoffError, Pages, Paired, Received, Want
from splitserve.transfer.handshake import authenticate_sender


@dataclass(frozen=True)
class LocalEnd:
    """What all of an engine's handoffs share."""

    model: ModelInfo
    copier: PageCopier
    secret: ClusterSecret
    timeout_s: float


@dataclass(eq=False)
class Exchange:
    """One request's handoff, as the scheduler and the transfer thread both see it."""

    handoff: Handoff
    token_bytes: bytes  # after the request's cache namespace
    num_tokens: int
    num_record_bytes: int
    on_ready: Callable[[], None]
    leases: asyncio.Queue[Lease] = field(default_factory=asyncio.Queue)  # at most one for each of its steps
    is_paired: bool = False
    num_sent_bytes: int = 0
    num_loaded_tokens: int = 0
    next_token_id: int | None = None
    record: bytes = b""


async def send(exchange: Exchange, local: LocalEnd, bootstrap: BootstrapServer) -> None:
    channel, claim = await bootstrap.meet_receiver(exchange.handoff.room)
    with contextlib.closing(channel):
        own_claim = _claim_of(exchange, local)
        if claim.kv_fingerprint != own_claim.kv_fingerprint:
            raise await channel.refuse("the KV fingerprints differ: the weights, their type or the page size do")
        if claim.tokens_digest != own_claim.tokens_digest:
            raise await channel.refuse(f"the two requests in room {claim.room} have different tokens")
        exchange.is_paired = True
        await channel.send(Paired())
        async with channel.kept_alive():
            want = await channel.receive(Want, after_keep_alives=True)
        exchange.on_ready()
        # Listening all along, this end notices a receiver that is gone before the prompt is computed for nothing.
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_send_pages(exchange, local.copier, channel, want.first_index))
                await channel.receive(Received, after_keep_alives=True)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def receive(exchange: Exchange, local: LocalEnd) -> None:
    channel = await Channel.connect(exchange.handoff.host, exchange.handoff.port, local.timeout_s)
    with contextlib.closing(channel):
        await authenticate_sender(channel, local.secret)
        await channel.send(_claim_of(exchange, local))
        try:
            await channel.receive(Paired)
        except HandoffError as error:
            raise HandoffError(f"not paired in room {exchange.handoff.room}: {error}") from None
        exchange.is_paired = True
        exchange.on_ready()
        async with channel.kept_alive():
            lease = await exchange.leases.get()
            await channel.send(Want(lease.num_tokens // local.copier.page_size))
            done = await _receive_pages(exchange, local.copier, channel, lease)
        if exchange.num_loaded_tokens < exchange.num_tokens or done.next_token_id >= local.model.vocab_size:
            raise HandoffError("the peer ended without all the pages and a token of the vocabulary")
        if done.num_record_bytes != exchange.num_record_bytes:
            raise HandoffError("the two requests ask for different logprobs")
        record = bytearray(done.num_record_bytes)
        await channel.receive_into(memoryview(record))
        exchange.next_token_id, exchange.record = done.next_token_id, bytes(record)
        with contextlib.suppress(HandoffError):  # all is here, whatever has become of the sender
            await channel.send(Received())


def _claim_of(exchange: Exchange, local: LocalEnd) -> Claim:
    return Claim(exchange.handoff.room, local.model.kv_fingerprint, xxhash.xxh3_128_digest(exchange.token_bytes))


async def _send_pages(exchange: Exchange, copier: PageCopier, channel: Channel, start: int) -> None:
    next_token_id = None
    async with channel.kept_alive():
        while next_token_id is None:
            lease = await exchange.leases.get()
            next_token_id = lease.next_token_id
            # A partial page goes only when no step will write to it any more.
            num_full_pages, num_odd_tokens = divmod(lease.num_tokens, copier.page_size)
            end = num_full_pages + (num_odd_tokens > 0 and next_token_id is not None)
            for group, page_table in enumerate(lease.page_tables):
                batch_pages = copier.max_batch_pages(group)
                for index in range(start, end, batch_pages):
                    page_ids = page_table[index : min(index + batch_pages, end)]
                    await channel.send(Pages(group, len(page_ids)), await copier.read(group, page_ids))
                    exchange.num_sent_bytes += len(page_ids) * copier.groups[group].page_bytes
            start = max(start, end)
    await channel.send(Done(next_token_id, len(lease.record)), memoryview(lease.record) if lease.record else None)


async def _receive_pages(exchange: Exchange, copier: PageCopier, channel: Channel, lease: Lease) -> Done:
    next_indices = [lease.num_tokens // copier.page_size] * len(lease.page_tables)
    buffer = memoryview(b"")
    while True:
        frame = await channel.receive(Pages, Done, after_keep_alives=True)
        if isinstance(frame, Done):
            return frame
        assert isinstance(frame, Pages)
        group, num_pages = frame.group, frame.num_pages
        if group >= len(next_indices) or num_pages > copier.max_batch_pages(group):
            raise HandoffError(f"the peer sent {num_pages} pages of group {group}, which is not a valid batch")
        page_ids = lease.page_tables[group][next_indices[group] : next_indices[group] + num_pages]
        if len(page_ids) < num_pages:
            raise HandoffError("the peer sent more pages than the prompt has")
        num_bytes = num_pages * copier.groups[group].page_bytes
        if len(buffer) < num_bytes:
            buffer = np.empty(num_bytes, np.uint8).data  # a bytearray would first be zeroed, under the GIL
        await channel.receive_into(buffer[:num_bytes])
        await copier.write(group, page_ids, buffer[:num_bytes])
        next_indices[group] += num_pages
        exchange.num_loaded_tokens = min(min(next_indices) * copier.page_size, exchange.num_tokens)
