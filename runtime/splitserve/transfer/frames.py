"""What the two ends of a handoff say. On the wire, a frame is its length in four bytes and then MessagePack.

    sender (has the KV, listens)             receiver (will answer, connects)
    Challenge                         ->
                                      <-     Response
    Proof                             ->
                                      <-     Claim
    Paired                            ->     when the sender's request is there too; or Elsewhere, at once
                                      <-     Want, when it has set pages aside
    Pages, ..., Pages, Done           ->     while the prompt is computed
                                      <-     Taken, after each `Pages` whose bytes are in the sender's window
                                      <-     Received

The sender may answer with `Refused` instead. From `Paired` on, both send `KeepAlive`. Fields may be added, with
defaults; any other change raises `HANDOFF_VERSION`.
"""

from typing import Annotated

import msgspec

HANDOFF_VERSION = 1

TCP = "tcp"

MAX_FRAME_BYTES = 2**16
MAX_BATCH_BYTES = 8 * 2**20  # of KV after one `Pages`, unless a single page is larger
NONCE_BYTES = 32

Index = Annotated[int, msgspec.Meta(ge=0)]
Nonce = Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]


class HandoffError(Exception):
    """Ends one handoff. The message names the cause."""


class Frame(msgspec.Struct, frozen=True, tag=True):
    """Its class name is its tag, so that name never changes."""


class Challenge(Frame, frozen=True):
    version: int
    nonce: Nonce


class Response(Frame, frozen=True):
    version: int
    nonce: Nonce
    proof: bytes


class Proof(Frame, frozen=True):
    proof: bytes


class Claim(Frame, frozen=True):
    room: int
    kv_fingerprint: str
    tokens_digest: bytes  # two prompts that meet in one room by mistake must not get each other's KV
    rank: int | None = None  # of the sender within its worker, modulo their number; None is whoever listens here


class Elsewhere(Frame, frozen=True):
    """Answers a claim with the rank of another engine: where that one listens."""

    host: str  # empty for the same
    port: int


class Paired(Frame, frozen=True, omit_defaults=True):
    windows: dict[str, bytes] = {}  # how each of its transports reaches the sender's window


class Want(Frame, frozen=True, omit_defaults=True):
    first_index: Index  # the receiver has the pages before this one
    max_window_bytes: Index = 0  # of a batch in the sender's window; 0 if none of those transports works


class Pages(Frame, frozen=True, omit_defaults=True):
    """The group's next pages. Their raw bytes follow, or else they are in the sender's window until `Taken`."""

    group: Index
    num_pages: Annotated[int, msgspec.Meta(ge=1)]
    window_offset: Index | None = None
    checksum: int = 0  # of those in the window


class Taken(Frame, frozen=True):
    pass


class Done(Frame, frozen=True, omit_defaults=True):
    """Followed by the raw bytes of that token's record."""

    next_token_id: Index | None  # None in a move
    num_record_bytes: Index = 0


class Received(Frame, frozen=True):
    pass


class Refused(Frame, frozen=True):
    reason: str


class KeepAlive(Frame, frozen=True):
    pass


Greeting = Challenge | Response | Proof | Claim | Elsewhere | Paired
AnyFrame = Greeting | Want | Pages | Taken | Done | Received | Refused | KeepAlive
