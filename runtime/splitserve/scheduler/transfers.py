"""The seam through which KV enters and leaves an engine other than by being computed. `tiers.py` has its other part.

A transfer goes `look_up` or `offer`, `Ready`, `load` or `store`, `Ended`. It may end at any point, and ends exactly
once. A new request takes no memory before its transfer is ready, and any request keeps its pages until that has ended.
No call blocks, and every wait behind the seam has a deadline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from splitserve.scheduler.request import Direction, Request


@dataclass(frozen=True)
class Lease:
    """Pages that a transfer may touch until it has ended."""

    page_tables: Sequence[Sequence[int]]  # per group, from the request's first token on
    num_tokens: int  # that have their KV in those pages already
    next_token_id: int | None = None  # sampled after the request's last token; it completes a store
    record: bytes = b""  # of that token


@dataclass(frozen=True)
class Ready:
    """The other end is there: it has KV to load, or room for what is stored."""

    request: Request


@dataclass(frozen=True)
class Ended:
    request: Request
    source: Literal["peer"]
    error: str | None = None
    num_tokens: int = 0  # that have KV after a load, whether or not it failed
    next_token_id: int | None = None  # if a load brought all KV and the sample that follows
    record: bytes = b""  # of that token


TransferEvent = Ready | Ended


class Transfers(Protocol):
    def look_up(self, request: Request) -> Direction | None:
        """Begin the transfer of a new request, if it has one."""

    def offer(self, request: Request, room: int, num_tokens: int) -> None:
        """Begin to copy the full pages of a running request's first tokens to the peer that comes to `room`."""

    def decline(self, room: int) -> None:
        """Tell the peer that comes to `room` that it need not wait for any pages."""

    def load(self, request: Request, lease: Lease) -> None:
        """Fill the pages after `lease.num_tokens`, which is a whole number of pages."""

    def store(self, request: Request, lease: Lease) -> None:
        """Offer what has been computed so far. Called after each of the request's steps."""

    def cancel(self, request: Request, reason: str) -> None:
        """Have the transfer end soon, with `reason` as its error."""

    def poll(self) -> Sequence[TransferEvent]: ...
