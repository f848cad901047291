"""The wires between a leader and its followers, and between the leaders of engines that share experts."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from splitserve.distributed.member import Member
from splitserve.distributed.wire import Address, Wire, WireListener, frame_of
from splitserve.errors import StartupError
from splitserve.runner.ranks.orders import Answer, Hello, Order, Purpose

FOLLOWER_PURPOSES: tuple[Purpose, ...] = ("steps", "pages", "chores")

Result = TypeVar("Result")


@dataclass
class Line:
    """A wire of one purpose to each follower."""

    member: Member
    wires: Mapping[int, Wire]  # by rank
    lock: threading.Lock = field(default_factory=threading.Lock)  # held from an order to its answers

    def tell(self, order: Order) -> None:
        frame = frame_of(order)
        for wire in self.wires.values():
            wire.send_frame(frame)

    def ask(self, order: Order, do_own: Callable[[], Result]) -> tuple[Result, list[Any]]:
        """The leader does its own part meanwhile. Raises `StartupError` for the first rank that has refused."""
        with self.lock:
            self.tell(order)
            try:
                own = do_own()
            finally:
                answers: dict[int, Answer] = {rank: wire.receive(Answer) for rank, wire in self.wires.items()}
        for rank, answer in answers.items():
            if answer.problem is not None:
                raise StartupError(f"{self.member.shape.name_of(rank)}: {answer.problem}")
        return own, [answer.value for answer in answers.values()]


@dataclass(frozen=True)
class Crew:
    """A leader's."""

    lines: Mapping[Purpose, Line]
    to_leaders: list[Wire]
    from_leaders: list[Wire]

    @classmethod
    def muster(cls, member: Member, folder: str, *, keeps_step: bool) -> "Crew":
        shape, arrivals = member.shape, queue.SimpleQueue[tuple[Hello, Wire]]()
        place = f"{folder}/crew" if shape.nnodes == 1 else (member.address, 0)
        listener = WireListener(place, member.secret, lambda wire: arrivals.put((wire.receive(Hello), wire)))
        with contextlib.closing(listener):
            addresses = member.gather(listener.address, Address | None)
            followers = [rank for rank in shape.ranks_of(member.place.engine) if rank != member.rank]
            leaders = [
                rank for rank in map(shape.leader_of, range(shape.dp_size)) if keeps_step and rank != member.rank
            ]
            to_leaders = [_call(member, addresses[rank], "cadence") for rank in leaders]
            with member.waiting_for([*followers, *leaders]):
                wires = dict(arrivals.get() for _ in range(len(FOLLOWER_PURPOSES) * len(followers) + len(leaders)))
        lines = {
            each: Line(member, {rank: wires[Hello(rank, each)] for rank in followers}) for each in FOLLOWER_PURPOSES
        }
        return cls(lines, to_leaders, [wires[Hello(rank, "cadence")] for rank in leaders])


def report_for_duty(member: Member) -> Iterator[Wire]:
    """A follower's wires, in the order of their purposes."""
    address = member.gather(None, Address | None)[member.shape.leader_of(member.place.engine)]
    return (_call(member, address, purpose) for purpose in FOLLOWER_PURPOSES)


def _call(member: Member, address: Any, purpose: Purpose) -> Wire:
    wire = Wire.connect(address, member.secret)
    wire.send(Hello(member.rank, purpose))
    return wire
