"""What a transport does. Calls may block and may come from several threads at once, and each has a deadline."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from splitserve.protocol.decoding import UNREADABLE

READ_TIMEOUT_S = 8


class TransportError(Exception):
    """The message names the cause."""


class Source(Protocol):
    """A peer's window."""

    def read(self, remote_offset: int, local_offset: int, num_bytes: int) -> None:
        """Copy from there into this engine's window, and return when that is done."""

    def close(self) -> None: ...


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    def describe(self) -> bytes:
        """All that a peer needs to reach this engine's window. It differs from one start to the next."""

    def connect(self, description: bytes) -> Source: ...


@dataclass(frozen=True)
class Extent:
    """Where a peer's window lies, among the addresses that a transport reads from."""

    address: int
    num_bytes: int

    def address_of(self, offset: int, num_bytes: int) -> int:
        if offset + num_bytes > self.num_bytes:
            raise TransportError("the peer named bytes outside its window")
        return self.address + offset


Description = TypeVar("Description")


def decode_description(description: bytes, kind: type[Description]) -> Description:
    try:
        return msgspec.msgpack.decode(description, type=kind)
    except UNREADABLE as error:
        raise TransportError(f"its description cannot be read: {error}") from None
