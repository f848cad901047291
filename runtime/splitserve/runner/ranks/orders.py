"""What a leader tells its followers, and what they answer.

Each follower has three wires, so that nothing slow holds up what is quick: one for steps and whatever must come
between two of them, one for pages, and one for chores, which leave the device alone.
"""

from typing import Any, Literal

import msgspec

from splitserve.options.adapters import AdapterSource
from splitserve.protocol.calls import MemoryTag
from splitserve.protocol.requests import Picture, Sampling
from splitserve.scheduler.step import DraftShape

Purpose = Literal["steps", "pages", "chores", "cadence"]
Tail = tuple[int, int, int]  # a row, the number of its tokens, and the last of them


class Hello(msgspec.Struct, frozen=True):
    rank: int
    purpose: Purpose


class Order(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class SentExtras(msgspec.Struct, frozen=True, array_like=True):
    """What changes a forward pass. What changes a draw stays with the leader."""

    num_prompt_tokens: int
    prompt_position: int | None
    prompt_embeds: bytes
    num_second_tokens: int


class SentSetup(msgspec.Struct, frozen=True, array_like=True):
    row: int
    token_ids: bytes
    num_computed_tokens: int
    sampling: Sampling
    extras: SentExtras | None
    adapter: tuple[int, int] | None  # its slot and its handle
    num_prompt_tokens: int
    pictures: list[Picture]  # without pixels


class SentPlacement(msgspec.Struct, frozen=True, array_like=True):
    item: int
    offset: int
    picture: Picture  # with pixels only if it is new
    tokens: tuple[int, int]
    encoding: int  # a handle
    is_new: bool


class Step(Order, frozen=True):
    """It has no answer."""

    setups: list[SentSetup]
    grants: list[tuple[int, int, int, list[int]]]
    rows: list[int]
    num_new_tokens: list[int]
    max_lengths: list[int]
    placements: list[SentPlacement]
    draft: DraftShape | None
    tails: list[Tail]  # for the stages that draw no token
    dropped: list[int]  # the handles that the leader has let go of


class EmptyPass(Order, frozen=True):
    """It has no answer either."""


class ChangeMemory(Order, frozen=True):
    tags: list[MemoryTag]
    releases: bool


class InstallWeights(Order, frozen=True):
    handle: int


class ReadWeights(Order, frozen=True):
    name: str
    num_rows: int


class CopyPages(Order, frozen=True):
    """Their bytes follow this order, or else its answer."""

    group: int
    page_ids: list[int]
    writes: bool
    num_steps: int  # that must be done first


class ReadAdapter(Order, frozen=True):
    handle: int
    source: AdapterSource


class AppendUpload(Order, frozen=True):
    data: bytes
    is_first: bool


class StageWeights(Order, frozen=True):
    handle: int
    model_path: str | None  # None for the upload


AnyOrder = (
    Step
    | EmptyPass
    | ChangeMemory
    | InstallWeights
    | ReadWeights
    | CopyPages
    | ReadAdapter
    | AppendUpload
    | StageWeights
)


class Answer(msgspec.Struct, frozen=True):
    value: Any = None
    problem: str | None = None
