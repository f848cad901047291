"""Ranks that compute something together: NCCL between GPUs, and gloo for all else."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store

from splitserve.distributed.member import Member
from splitserve.distributed.wire import PeerLostError

PATIENCE = timedelta(days=30)  # the hub keeps the deadlines, since it can name who is late


class Peers:
    """A rank that is alone. Each operation is called by all peers, in the same order, on contiguous tensors."""

    size, index = 1, 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """In place."""
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """[peer, ...]."""
        return tensor[None]

    def start_exchange(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Callable[[], Tensor]:
        """Sends each peer so many of `rows`, in turn. The result waits for those that the peers send here."""
        return lambda: rows

    def send(self, tensor: Tensor, target: int) -> None:
        raise NotImplementedError

    def receive(self, tensor: Tensor, source: int) -> Tensor:
        raise NotImplementedError

    def awaited(self) -> contextlib.AbstractContextManager[None]:
        """Around reading a result on the host. With NCCL that is where the wait is, and not in the operation."""
        return contextlib.nullcontext()

    def span_of(self, count: int, unit: int = 1) -> range:
        """This rank's share of so many things, which are dealt out in whole units."""
        num_units = count // unit
        return range(self.index * num_units // self.size * unit, (self.index + 1) * num_units // self.size * unit)

    def addend(self, tensor: Tensor) -> Tensor:
        """Of a tensor that all peers have, what this one must put into a sum. In place."""
        return tensor.zero_() if self.index else tensor


ALONE = Peers()


class Board(Store):
    """The hub's board, where torch's backends look for a store. torch's own would listen to anybody, everywhere."""

    def __init__(self, member: Member, prefix: str) -> None:
        super().__init__()
        self._member, self._prefix = member, prefix

    def set(self, key: str, value: Any) -> None:
        self._member.post(self._prefix + key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._member.read(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._member.has(self._prefix + key) for key in keys)


class ConnectedPeers(Peers):
    def __init__(self, member: Member, name: str, ranks: Sequence[int], *, uses_nccl: bool) -> None:
        self.size, self.index = len(ranks), ranks.index(member.rank)
        self._member, self._ranks, self._uses_nccl = member, tuple(ranks), uses_nccl
        self._board = Board(member, f"{name}/{ranks[0]}/")  # kept, since torch holds only its C++ half
        backends: Any = distributed
        with self._together():
            if uses_nccl:
                self._backend = backends.ProcessGroupNCCL(self._board, self.index, self.size, timeout=PATIENCE)
            else:
                options = backends.ProcessGroupGloo._Options()
                options._devices = [backends.ProcessGroupGloo.create_device(hostname=member.address)]
                options._timeout = PATIENCE
                self._backend = backends.ProcessGroupGloo(self._board, self.index, self.size, options)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._in_place(tensor, lambda own: self._backend.allreduce([own]))

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        options = distributed.BroadcastOptions()
        options.rootRank = source
        return self._in_place(tensor, lambda own: self._backend.broadcast([own], options))

    def gather(self, tensor: Tensor) -> Tensor:
        own = self._reachable(tensor)
        with torch.inference_mode(False):  # gloo writes to it on a thread of its own
            gathered = torch.empty(self.size, *own.shape, dtype=own.dtype, device=own.device)
            parts = list(gathered.unbind())
        with self._together():
            self._backend.allgather([parts], [own]).wait()
        return gathered.to(tensor.device)

    def start_exchange(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Callable[[], Tensor]:
        own = self._reachable(rows)
        received = own.new_empty(sum(num_received), *own.shape[1:])
        with self._together():
            work = self._backend.alltoall_base(received, own, num_received, num_sent)

        def finish() -> Tensor:
            with self._together():
                work.wait()
            return received.to(rows.device)

        return finish

    def send(self, tensor: Tensor, target: int) -> None:
        with self._together(target):
            self._backend.send([self._reachable(tensor)], target, 0).wait()

    def receive(self, tensor: Tensor, source: int) -> Tensor:
        return self._in_place(tensor, lambda own: self._backend.recv([own], source, 0), source)

    def awaited(self) -> contextlib.AbstractContextManager[None]:
        return self._member.waiting_for(self._ranks)

    def _in_place(self, tensor: Tensor, start: Callable[[Tensor], Any], peer: int | None = None) -> Tensor:
        own = self._reachable(tensor)
        with self._together(peer):
            start(own).wait()
        return tensor if own is tensor else tensor.copy_(own)

    def _reachable(self, tensor: Tensor) -> Tensor:
        return tensor if self._uses_nccl else tensor.cpu()

    @contextlib.contextmanager
    def _together(self, peer: int | None = None) -> Iterator[None]:
        try:
            with self._member.waiting_for(self._ranks if peer is None else (self._ranks[peer],)):
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLostError(str(error).partition("\n")[0]) from error
