"""A prefill engine's bootstrap server, where each sender meets its receiver by room. Either may come first."""

import asyncio
import logging
import socket
from dataclasses import dataclass, field

from splitserve.protocol.secret import ClusterSecret
from splitserve.transfer.channel import Channel
from splitserve.transfer.frames import Claim, HandoffError
from splitserve.transfer.handshake import authenticate_receiver

logger = logging.getLogger(__name__)

# Of connections that no sender has taken over yet. The queue's bound limits those that one has.
MAX_UNPAIRED_CONNECTIONS = 1024
ACCEPT_RETRY_S = 0.1


@dataclass
class Room:
    has_sender: bool = False
    receiver: tuple[Channel, Claim] | None = None
    receiver_came: asyncio.Event = field(default_factory=asyncio.Event)
    paired: asyncio.Event = field(default_factory=asyncio.Event)  # the sender owns the channel from then on


class BootstrapServer:
    def __init__(self, listener: socket.socket, secret: ClusterSecret, timeout_s: float) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._secret = secret
        self._timeout_s = timeout_s
        self._rooms: dict[int, Room] = {}
        self._unpaired: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                logger.warning("The bootstrap server cannot accept a connection: %s", error)
                await asyncio.sleep(ACCEPT_RETRY_S)
                continue
            if len(self._unpaired) >= MAX_UNPAIRED_CONNECTIONS:
                connection.close()
                continue
            task = asyncio.create_task(self._welcome(Channel(connection, self._timeout_s), address[0]))
            self._unpaired.add(task)
            task.add_done_callback(self._unpaired.discard)

    async def meet_receiver(self, number: int) -> tuple[Channel, Claim]:
        """Wait in a room for its receiver. The caller closes the channel."""
        room = self._rooms.setdefault(number, Room())
        if room.has_sender:
            raise HandoffError(f"room {number} has another sender")
        room.has_sender = True
        try:
            async with asyncio.timeout(self._timeout_s):
                while room.receiver is None:
                    room.receiver_came.clear()
                    await room.receiver_came.wait()
        except TimeoutError:
            raise HandoffError(f"no receiver came to room {number} in {self._timeout_s:g} s") from None
        finally:
            room.has_sender = False
            self._forget_if_empty(number, room)
        receiver, room.receiver = room.receiver, None
        room.paired.set()
        del self._rooms[number]
        return receiver

    async def _welcome(self, channel: Channel, host: str) -> None:
        try:
            await authenticate_receiver(channel, self._secret)
            await self._meet_sender(channel, await channel.receive(Claim))
        except HandoffError as error:
            logger.info("The bootstrap server turned %s away: %s", host, error)
            channel.close()

    async def _meet_sender(self, channel: Channel, claim: Claim) -> None:
        room = self._rooms.setdefault(claim.room, Room())
        if room.receiver is not None:
            raise await channel.refuse(f"room {claim.room} has another receiver")
        room.receiver = channel, claim
        room.receiver_came.set()
        try:
            async with asyncio.timeout(self._timeout_s):
                await room.paired.wait()
        except TimeoutError:
            if room.paired.is_set():  # in the same turn of the loop as the deadline
                return
            room.receiver = None
            self._forget_if_empty(claim.room, room)
            raise await channel.refuse(f"no sender came to room {claim.room} in {self._timeout_s:g} s") from None

    def _forget_if_empty(self, number: int, room: Room) -> None:
        if not room.has_sender and room.receiver is None:
            del self._rooms[number]
