"""What the scheduler asks of a runner, and what it gets back.

A running request holds one *row* of device state: its known tokens, how many of them have KV, its page tables and its
sampling parameters. A step computes the KV of some more tokens of some rows. When that catches a row up with its known
tokens, the device samples the next token and appends it to the row by itself. So the scheduler can plan the following
step before it has seen that token.

Steps run in the order of submission. A row may therefore be set up anew while steps of its last holder are in flight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.cache.groups import CacheGroup
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.messages import PromptRecords
from splitserve.protocol.requests import Inspection, Picture, Sampling, Shaping
from splitserve.scheduler.adapters import SlottedAdapter
from splitserve.scheduler.guides import Guide
from splitserve.scheduler.pictures import Placement


class DraftShape(NamedTuple):
    """The tree of drafts that each entry of a round has. With one branch it is a chain."""

    depth: int
    num_branches: int  # that are followed at each level
    num_nodes: int  # that are verified, the row's last known token included

    @property
    def num_slots(self) -> int:
        """From that token on, the positions whose KV a round may write."""
        return max(self.num_nodes, 1 + self.num_branches * (self.depth - 1))


class RoundOffer(NamedTuple):
    shape: DraftShape
    costs: Sequence[float]  # in plain steps, for one entry, for two, and so on up to the most that it can have


@dataclass(frozen=True)
class Capacity:
    """The limits that a runner was sized for. No plan may exceed them."""

    num_rows: int
    max_step_tokens: int
    context_length: int  # the most tokens in a row, the sampled ones included
    page_size: int
    groups: tuple[CacheGroup, ...]
    num_adapter_slots: int = 0
    pools: bool = False  # it gives vectors, and its tokens mean nothing
    skips_prefixes: bool = True  # a prompt's first tokens need no step if their KV is cached
    vision: VisionInfo | None = None
    rounds: tuple[RoundOffer, ...] = ()
    num_stages: int = 1  # with more, a row may not be in a step while a draw of its own is in flight


@dataclass(frozen=True, eq=False)
class RowExtras:
    """What a request needs beyond a plain draw. Most need none of it.

    A runner keeps its state for the row as long as this object lives, which is as long as the request has the row.
    """

    num_prompt_tokens: int
    shaping: Shaping | None = None
    stop_token_ids: Sequence[int] = ()
    guide: Guide | None = None
    inspection: Inspection | None = None
    prompt_embeds: bytes = b""
    num_second_tokens: int = 0


class RowSetup(NamedTuple):
    """Gives a row to a request. Its page tables start empty: `PageGrant`s fill them, cached pages included."""

    row: int
    token_ids: Sequence[int]
    num_computed_tokens: int  # fewer than `len(token_ids)`
    sampling: Sampling
    extras: RowExtras | None = None
    adapter: SlottedAdapter | None = None  # the runner fills the slot, unless it has that adapter there
    num_prompt_tokens: int = 0
    pictures: Sequence[Picture] = ()


class PageGrant(NamedTuple):
    """Writes `page_ids` into a row's page table, from `first_index` on."""

    group: int
    row: int
    first_index: int
    page_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One forward pass, after its setups and grants. `rows` and the two fields after it have one item per entry."""

    setups: Sequence[RowSetup]
    grants: Sequence[PageGrant]
    rows: Sequence[int]  # not empty, in any order
    num_new_tokens: Sequence[int]
    max_lengths: Sequence[int]  # at least the row's computed tokens after this step
    placements: Sequence[Placement] = ()
    draft: DraftShape | None = None  # makes it a round, whose entries each have one new token besides their drafts


@dataclass(frozen=True, slots=True)
class StepResult:
    # Per entry, the tokens that the step appended to the row. Meaningless for a row that has not caught up.
    token_ids: Sequence[list[int]]
    used_graph: bool = False
    # By entry, for the few that have any.
    records: Mapping[int, bytes] = field(default_factory=dict)  # of the appended tokens
    prompt_records: Mapping[int, PromptRecords] = field(default_factory=dict)
    failures: Mapping[int, str] = field(default_factory=dict)  # of a guide; the entry's tokens mean nothing
    vectors: Mapping[int, bytes] = field(default_factory=dict)  # of the row's tokens so far
    nan_entries: Sequence[int] = ()  # whose logits held NaN, if the runner looks for that


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the step. Once this returns, the step touches no page any more and its KV can be read."""


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def submit(self, plan: StepPlan) -> PendingStep:
        """Queue a step behind the earlier ones.

        On a GPU this does not wait for the device, unless a guide needs the step before. Then the device has this
        step's forward pass to work on meanwhile.
        """
