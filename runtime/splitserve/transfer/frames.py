"""What the two ends of a handoff say. On the wire, a frame is its length in four bytes and then MessagePack.

    sender (prefill, listens)                receiver (decode, connects)
    Challenge                         ->
                                      <-     Response
    Proof                             ->
                                      <-     Claim
    Paired                            ->     when the sender's request is there too
                                      <-     Want, when it has set pages aside
    Pages, ..., Pages, Done           ->     while the prompt is computed
                                      <-     Received

The sender may answer with `Refused` instead. From `Paired` on, both send `KeepAlive`. Fields may be added, with
defaults; any other change raises `HANDOFF_VERSION`.
"""

from typing import Annotated

import msgspec

HANDOFF_VERSION = 1

MAX_FRAME_BYTES = 4096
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


class Paired(Frame, frozen=True):
    pass


class Want(Frame, frozen=True):
    first_index: Index  # the receiver has the pages before this one


class Pages(Frame, frozen=True):
    """Followed by the raw bytes of the group's next pages."""

    group: Index
    num_pages: Annotated[int, msgspec.Meta(ge=1)]


class Done(Frame, frozen=True, omit_defaults=True):
    """Followed by the raw bytes of that token's record."""

    next_token_id: Index
    num_record_bytes: Index = 0


class Received(Frame, frozen=True):
    pass


class Refused(Frame, frozen=True):
    reason: str


class KeepAlive(Frame, frozen=True):
    pass


AnyFrame = Challenge | Response | Proof | Claim | Paired | Want | Pages | Done | Received | Refused | KeepAlive
