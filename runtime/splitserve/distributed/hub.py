"""Where a worker's ranks meet, in the top process of node 0. It has the board, and says who has failed.

The hub computes nothing, so it still answers when every rank is stuck. Silence is counted in its own beats, so that a
hub which was frozen blames nobody.
"""

import contextlib
import ipaddress
import socket
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from splitserve.distributed.notices import (
    BEAT_INTERVAL_S,
    MAX_SILENT_BEATS,
    AnyNotice,
    Beat,
    Failed,
    Leaving,
    NodeHello,
    Notice,
    Posted,
    RankHello,
    Ready,
    address_key,
)
from splitserve.distributed.wire import Address, PeerLostError, Wire, WireListener
from splitserve.options import ParallelOptions
from splitserve.protocol.secret import ClusterSecret

LOOPBACK = "127.0.0.1"


@dataclass
class Seat:
    wire: Wire
    beat: Beat = field(default_factory=Beat)
    num_silent_beats: int = 0


class Hub:
    def __init__(self, shape: ParallelOptions, settings: Mapping[str, Any], step_patience_s: float) -> None:
        self.cause: str | None = None  # of the worker's end, unless that was in good order
        self.is_asked_to_drain = False  # by a node that was told to stop
        self.engine_ports: dict[int, int | None] = {}  # of the ranks that are ready
        self.is_settled = threading.Event()  # all are ready, or the worker has ended
        self._shape, self._settings, self._step_patience_s = shape, settings, step_patience_s
        self._board: dict[str, bytes] = {address_key(0): LOOPBACK.encode()} if shape.nnodes == 1 else {}
        self._seats: dict[int, Seat] = {}
        self._nodes: dict[int, Wire] = {}
        self._listeners: list[WireListener] = []
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        threading.Thread(target=self._watch, name="hub", daemon=True).start()

    def listen(self, address: Address, secret: ClusterSecret) -> None:
        self._listeners.append(WireListener(address, secret, self._serve))

    def address_of(self, node: int) -> str:
        return self._board[address_key(node)].decode()

    def end(self, cause: str | None) -> None:
        """Only the first call counts. Ranks exit when their wire closes."""
        with self._lock:
            if self._has_ended.is_set():
                return
            self.cause = cause
            self._has_ended.set()
            self.is_settled.set()
            for listener in self._listeners:
                listener.close()
            _tell(self._nodes.values(), Leaving() if cause is None else Failed(cause))
            for wire in (*self._nodes.values(), *(seat.wire for seat in self._seats.values())):
                wire.hang_up()

    def _serve(self, wire: Wire) -> None:
        with wire.socket, contextlib.suppress(PeerLostError):
            match wire.receive(RankHello | NodeHello):
                case RankHello(rank):
                    self._serve_rank(rank, wire)
                case NodeHello(node, settings):
                    self._serve_node(node, settings, wire)

    def _serve_rank(self, rank: int, wire: Wire) -> None:
        """That its wire closes is no news: its node tells how it ended."""
        with self._lock:
            if self._has_ended.is_set():
                return
            seat = self._seats[rank] = Seat(wire)
            for key, value in self._board.items():
                wire.send(Posted(key, value))
        while notice := wire.receive(AnyNotice):
            seat.num_silent_beats = 0
            match notice:
                case Beat():
                    seat.beat = notice
                case Posted(key, value):
                    self._post(key, value)
                case Ready(engine_port):
                    self._on_ready(rank, engine_port)
                case Failed(cause):
                    self.end(f"{self._shape.name_of(rank)}: {cause}")

    def _serve_node(self, node: int, settings: Mapping[str, Any], wire: Wire) -> None:
        with self._lock:
            if self._has_ended.is_set():
                return
            if node in self._nodes:
                wire.send(Failed(f"--node-rank {node}: another node has joined with it"))
                return
            self._nodes[node] = wire
        for name, own in self._settings.items():
            if (other := settings.get(name)) != own:
                self.end(f"{name} is {other} on node {node}, and {own} on node 0; start all nodes alike")
        try:
            wire.send(Beat())
            self._post(address_key(0), _plain_address(wire.socket.getsockname()[0]))
            self._post(address_key(node), _plain_address(wire.socket.getpeername()[0]))
            while notice := wire.receive(Failed | Leaving):
                if isinstance(notice, Failed):
                    self.end(notice.cause)
                else:
                    self.is_asked_to_drain = True
        except (PeerLostError, OSError):
            self.end(f"node {node} has gone, and with it {self._names(self._shape.ranks_on(node))}")

    def _post(self, key: str, value: bytes) -> None:
        with self._lock:
            if key not in self._board:
                self._board[key] = value
                _tell((seat.wire for seat in self._seats.values()), Posted(key, value))

    def _on_ready(self, rank: int, engine_port: int | None) -> None:
        with self._lock:
            self.engine_ports[rank] = engine_port
            if len(self.engine_ports) == self._shape.num_ranks:
                _tell(self._nodes.values(), Ready())
                self.is_settled.set()

    def _watch(self) -> None:
        num_beats = 0
        while not self._has_ended.wait(BEAT_INTERVAL_S):
            num_beats += 1
            with self._lock:
                _tell(self._nodes.values(), Beat())
                for seat in self._seats.values():
                    seat.num_silent_beats += 1
                if cause := self._find_absent(num_beats) or self._find_silent() or self._find_late():
                    self.end(cause)

    def _find_absent(self, num_beats: int) -> str | None:
        absent = [rank for rank in range(self._shape.num_ranks) if rank not in self._seats]
        if absent and num_beats * BEAT_INTERVAL_S > self._shape.dist_timeout:
            return f"{self._names(absent)} did not join in --dist-timeout ({self._shape.dist_timeout:g} s)"
        return None

    def _find_silent(self) -> str | None:
        """At the start, a library may hold a rank's every thread up for long."""
        limit = MAX_SILENT_BEATS if self.is_settled.is_set() else self._shape.dist_timeout / BEAT_INTERVAL_S
        silent = [rank for rank, seat in self._seats.items() if seat.num_silent_beats > max(limit, 2)]
        return f"{self._names(silent)} gave no sign of life for {limit * BEAT_INTERVAL_S:g} s" if silent else None

    def _find_late(self) -> str | None:
        flag, patience_s = "--dist-timeout", self._shape.dist_timeout
        if self.is_settled.is_set():
            flag, patience_s = "--watchdog-timeout", self._step_patience_s
        beats = {rank: seat.beat for rank, seat in self._seats.items() if seat.num_silent_beats <= 2}
        overdue = [rank for rank, beat in beats.items() if beat.waited_s > patience_s]
        late = {culprit for rank in overdue for culprit in find_culprits(rank, beats)}
        return f"{self._names(late)} held the worker up for more than {flag} ({patience_s:g} s)" if late else None

    def _names(self, ranks: Iterable[int]) -> str:
        return ", ".join(map(self._shape.name_of, sorted(ranks)))


def find_culprits(waiter: int, beats: Mapping[int, Beat]) -> set[int]:
    """The ranks at which the chain of waits ends. One without a beat is taken to be busy."""
    reached, unvisited = {waiter}, [waiter]
    while unvisited:
        awaited = set(beats.get(unvisited.pop(), Beat()).awaited) - reached
        reached |= awaited
        unvisited += awaited
    ends = {rank: beat for rank in reached if not (beat := beats.get(rank, Beat())).awaited}
    return {rank for rank, beat in ends.items() if not beat.is_idle} or set(ends) or reached - {waiter}


def listening_address(host: str, port: int) -> tuple[str, int]:
    """The name of a pod may not resolve within it yet, so all but loopback means every interface."""
    if is_loopback(host):
        return LOOPBACK if host == "localhost" else host, port
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0", port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _plain_address(address: str) -> bytes:
    return address.removeprefix("::ffff:").encode()


def _tell(wires: Iterable[Wire], notice: Notice) -> None:
    for wire in wires:
        with contextlib.suppress(PeerLostError):
            wire.send(notice)
