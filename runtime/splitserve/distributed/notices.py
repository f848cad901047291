"""What ranks and nodes say to their worker's hub, and it to them. All run one release, so it has no version."""

from typing import Any

import msgspec

BEAT_INTERVAL_S = 1.0
MAX_SILENT_BEATS = 15


class Notice(msgspec.Struct, frozen=True, tag=True):
    pass


class RankHello(Notice, frozen=True):
    rank: int


class NodeHello(Notice, frozen=True):
    node: int
    settings: dict[str, Any]  # that all nodes must have alike


class Posted(Notice, frozen=True):
    """An entry of the board, of which every rank has a copy."""

    key: str
    value: bytes


class Beat(Notice, frozen=True):
    awaited: tuple[int, ...] = ()  # the ranks that the sender cannot go on without
    waited_s: float = 0.0  # for those, or else for its own step
    is_idle: bool = False


class Ready(Notice, frozen=True):
    """From a rank, and once all have said so, from the hub to the nodes."""

    engine_port: int | None = None


class Failed(Notice, frozen=True):
    """The first to reach the hub ends the worker, and goes on to the nodes."""

    cause: str


class Leaving(Notice, frozen=True):
    """From a node that has been told to stop. From the hub, the worker has stopped in good order."""


AnyNotice = RankHello | NodeHello | Posted | Beat | Ready | Failed | Leaving


def address_key(node: int) -> str:
    """Of the IP address at which the other nodes reach that one."""
    return f"address/{node}"
