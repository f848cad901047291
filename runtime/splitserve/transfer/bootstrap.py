"""An engine's bootstrap server, where each sender meets its receiver by room. Either may come first."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from splitserve.protocol.secret import ClusterSecret
from splitserve.transfer.budget import ConnectionBudget
from splitserve.transfer.channel import Channel
from splitserve.transfer.frames import Claim, Elsewhere, HandoffError
from splitserve.transfer.handshake import authenticate_receiver

logger = logging.getLogger(__name__)

MAX_HANDSHAKES = 1024  # of peers that have proved nothing yet
ACCEPT_RETRY_S = 0.1


@dataclass
class Room:
    has_sender: bool = False
    receiver: tuple[Channel, Claim] | None = None
    receiver_came: asyncio.Event = field(default_factory=asyncio.Event)
    is_paired: bool = False  # the sender owns the channel from then on
    stirred: asyncio.Event = field(default_factory=asyncio.Event)  # by the pairing, or by the receiver's leaving


@dataclass(frozen=True)
class Siblings:
    """The engines of a worker. Other routers than ours know one bootstrap port for them all."""

    own_rank: int = 0
    places: Sequence[Elsewhere] = ()

    def place_for(self, claim: Claim) -> Elsewhere | None:
        if claim.rank is None or not self.places or (rank := claim.rank % len(self.places)) == self.own_rank:
            return None
        return self.places[rank]


class BootstrapServer:
    def __init__(
        self,
        listener: socket.socket,
        secret: ClusterSecret,
        timeout_s: float,
        budget: ConnectionBudget,
        siblings: Siblings,
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._secret = secret
        self._timeout_s = timeout_s
        self._budget = budget
        self._siblings = siblings
        self._handshakes = asyncio.Semaphore(MAX_HANDSHAKES)
        self._rooms: dict[int, Room] = {}
        self._unpaired: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Peers for which there is no room wait in the listener's backlog."""
        while True:
            await self._budget.acquire()
            await self._handshakes.acquire()
            connection, host = await self._accept()
            channel = Channel(connection, self._timeout_s, self._budget.release)
            self._keep(asyncio.create_task(self._welcome(channel, host)))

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
        receiver[0].unwatch()
        room.is_paired = True
        room.stirred.set()
        del self._rooms[number]
        return receiver

    def decline(self, number: int, reason: str) -> None:
        """Send away whoever comes to a room."""

        async def refuse_receiver() -> None:
            with contextlib.suppress(HandoffError):
                channel, _ = await self.meet_receiver(number)
                with contextlib.closing(channel):
                    await channel.refuse(reason)

        self._keep(asyncio.create_task(refuse_receiver()))

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._unpaired.add(task)
        task.add_done_callback(self._unpaired.discard)

    async def _accept(self) -> tuple[socket.socket, str]:
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(self._listener)
                return connection, address[0]
            except OSError as error:
                logger.warning("The bootstrap server cannot accept a connection: %s", error)
                await asyncio.sleep(ACCEPT_RETRY_S)

    async def _welcome(self, channel: Channel, host: str) -> None:
        try:
            try:
                await authenticate_receiver(channel, self._secret)
                claim = await channel.receive(Claim)
            finally:
                self._handshakes.release()
            if place := self._siblings.place_for(claim):
                await channel.send(place)
                channel.close()
            else:
                await self._meet_sender(channel, claim)
        except HandoffError as error:
            logger.info("The bootstrap server turned %s away: %s", host, error)
            channel.close()

    async def _meet_sender(self, channel: Channel, claim: Claim) -> None:
        room = self._rooms.setdefault(claim.room, Room())
        if room.receiver is not None:
            raise await channel.refuse(f"room {claim.room} has another receiver")
        room.receiver = channel, claim
        room.receiver_came.set()
        room.stirred.clear()
        # A receiver says nothing until it is paired, so any sign of it means that its request has been aborted.
        channel.watch(room.stirred.set)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout_s):
                await room.stirred.wait()
        if room.is_paired:
            return
        channel.unwatch()
        room.receiver = None
        self._forget_if_empty(claim.room, room)
        if not room.stirred.is_set():
            raise await channel.refuse(f"no sender came to room {claim.room} in {self._timeout_s:g} s")
        channel.close()

    def _forget_if_empty(self, number: int, room: Room) -> None:
        if not room.has_sender and room.receiver is None:
            del self._rooms[number]
