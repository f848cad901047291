"""A rank's end of its wire to the hub. Importing this loads no torch."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from splitserve.distributed.notices import BEAT_INTERVAL_S, Beat, Failed, Notice, Posted, RankHello, Ready, address_key
from splitserve.distributed.wire import Address, PeerLostError, Wire
from splitserve.options import ParallelOptions
from splitserve.protocol.secret import ClusterSecret

Value = TypeVar("Value")


class Wait(NamedTuple):
    ranks: tuple[int, ...]
    since_s: float


class Member:
    def __init__(
        self, shape: ParallelOptions, rank: int, hub: Address, secret: ClusterSecret, on_end: Callable[[], object]
    ) -> None:
        self.shape, self.rank, self.place, self.secret = shape, rank, shape.place_of(rank), secret
        self.is_idle = False
        self._wait: Wait | None = None
        self._board: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._gatherings = itertools.count()
        self._wire = Wire.connect(hub, secret)
        self._tell(RankHello(rank))
        threading.Thread(target=self._listen, args=(on_end,), name="board", daemon=True).start()
        threading.Thread(target=self._beat, name="beat", daemon=True).start()

    @property
    def address(self) -> str:
        """The IP address at which the other ranks reach this one."""
        return self.read(address_key(self.shape.node_rank)).decode()

    def post(self, key: str, value: bytes) -> None:
        self._tell(Posted(key, value))

    def has(self, key: str) -> bool:
        return key in self._board

    def read(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._board)
        return self._board[key]

    def gather(self, value: Value, kind: Any) -> list[Value]:
        """Each rank's value. For the start alone, where all ranks make the same calls in the same order."""
        number = next(self._gatherings)
        keys = [f"gathered/{number}/{rank}" for rank in range(self.shape.num_ranks)]
        self.post(keys[self.rank], msgspec.msgpack.encode(value))
        values = []
        for rank, key in enumerate(keys):
            with self.waiting_for((rank,)):
                values.append(msgspec.msgpack.decode(self.read(key), type=kind))
        return values

    @contextlib.contextmanager
    def waiting_for(self, ranks: Sequence[int]) -> Iterator[None]:
        """For the main thread. It gives the wait a deadline, at which the hub names whoever is late.

        With no `ranks` it is a stretch of work, in which the rank may also wait for its device, and that for others.
        """
        outer, self._wait = self._wait, Wait(tuple(ranks), time.monotonic())
        try:
            yield
        finally:
            self._wait = outer

    def report_ready(self, engine_port: int | None) -> None:
        self._tell(Ready(engine_port))

    def report_failure(self, cause: str) -> None:
        self._tell(Failed(cause))

    def _tell(self, notice: Notice) -> None:
        with contextlib.suppress(PeerLostError):  # then `on_end` is on its way
            self._wire.send(notice)

    def _listen(self, on_end: Callable[[], object]) -> None:
        with contextlib.suppress(PeerLostError):
            while posted := self._wire.receive(Posted):
                with self._changed:
                    self._board[posted.key] = posted.value
                    self._changed.notify_all()
        on_end()

    def _beat(self) -> None:
        while True:
            wait = self._wait
            self._tell(Beat(wait.ranks, time.monotonic() - wait.since_s) if wait else Beat(is_idle=self.is_idle))
            time.sleep(BEAT_INTERVAL_S)
