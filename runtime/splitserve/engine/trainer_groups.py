"""An engine's places in trainers' process groups, from which it receives weights.

Each is a process of its own. A collective cannot be interrupted, and gloo and NCCL end their process when a peer
misbehaves, so only that keeps a deadline and the engine alive.
"""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from typing import IO

import msgspec

from splitserve.engine.desk import Desk
from splitserve.engine.weight_updates import WeightUpdates
from splitserve.protocol.calls import NOT_HERE, JoinGroup, LeaveGroup, ReceiveTensors, RefusedError
from splitserve.protocol.trainer import Announced, Membership

logger = logging.getLogger(__name__)

PEER_MODULE = "splitserve.runner.trainer_peer"
MAX_GROUPS = 8


class Peer:
    """The engine's end of that process. Its methods block, and `stop` ends their wait."""

    def __init__(self, gpu_id: int) -> None:
        self._socket, far_end = socket.socketpair()
        with far_end:
            command = [sys.executable, "-P", "-m", PEER_MODULE, str(far_end.fileno()), str(gpu_id)]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[far_end.fileno()])

    def join(self, member: Membership) -> None:
        self._socket.settimeout(member.patience_s)
        self._socket.sendall(msgspec.json.encode(member) + b"\n")
        self._expect(f"the group at {member.host}:{member.port} was not complete")

    def receive(self, tensors: Sequence[Announced], file: IO[bytes], patience_s: float) -> None:
        self._socket.settimeout(patience_s)
        socket.send_fds(self._socket, [b"f"], [file.fileno()])
        self._socket.sendall(msgspec.json.encode(tensors) + b"\n")
        for each in tensors:
            self._expect(f"{each.name[:200]} had not come")

    def stop(self) -> None:
        with self._child, self._socket:
            self._child.kill()

    def _expect(self, lack: str) -> None:
        try:
            first = self._socket.recv(1)
            problem = b"" if first == b"\n" else first + self._socket.recv(4096)
        except TimeoutError:
            raise RefusedError(f"{lack} after {self._socket.gettimeout():g} s") from None
        if not first:
            raise RefusedError(f"{lack} when the receiving process ended; the worker's log may say why")
        if problem:
            raise RefusedError(f"{lack}: {problem.decode(errors='replace').strip()}")


class TrainerGroups:
    def __init__(self, updates: WeightUpdates, gpu_id: int, desk: Desk) -> None:
        self._updates = updates
        self._gpu_id = gpu_id
        self._peers: dict[str, Peer] = {}  # by the group's name
        self._busy: set[Peer] = set()
        desk.handle(JoinGroup, self._join)
        desk.handle(ReceiveTensors, self._receive)
        desk.handle(LeaveGroup, self._leave)

    async def _join(self, call: JoinGroup, frontend: bytes) -> None:
        self._updates.check_enabled()
        member, name = call.member, call.member.group_name
        if name in self._peers:
            raise RefusedError(f"group_name: the engine is in a group {name!r} already; destroy that first")
        if len(self._peers) >= MAX_GROUPS:
            raise RefusedError(f"the engine is in {MAX_GROUPS} groups already; destroy one first")
        self._peers[name] = Peer(self._gpu_id)
        async with self._using(name) as peer:
            await asyncio.to_thread(peer.join, member)
        logger.info("Joined the trainer's group %r as rank %d of %d", name, member.rank, member.world_size)

    async def _receive(self, call: ReceiveTensors, frontend: bytes) -> None:
        async with self._using(call.group_name) as peer:
            file = self._updates.upload_file(call.update_id, sum(each.nbytes for each in call.tensors))
            await asyncio.to_thread(peer.receive, call.tensors, file, call.patience_s)

    async def _leave(self, call: LeaveGroup, frontend: bytes) -> None:
        await self._drop(call.group_name, self._find(call.group_name))

    def _find(self, name: str) -> Peer:
        if name not in self._peers:
            raise RefusedError(f"group_name: the engine is in no group {name!r}", NOT_HERE)
        return self._peers[name]

    @contextlib.asynccontextmanager
    async def _using(self, name: str) -> AsyncIterator[Peer]:
        """After a failure nobody knows which broadcast is next, so the engine leaves the group."""
        peer = self._find(name)
        if peer in self._busy:
            raise RefusedError(f"group_name: the engine is still busy with the group {name!r}")
        self._busy.add(peer)
        try:
            yield peer
        except BaseException as error:
            await self._drop(name, peer)
            if isinstance(error, OSError):
                raise RefusedError(f"cannot take part in the group {name!r}: {error}") from None
            raise
        finally:
            self._busy.discard(peer)

    async def _drop(self, name: str, peer: Peer) -> None:
        if self._peers.get(name) is peer:
            del self._peers[name]
            await asyncio.to_thread(peer.stop)
