"""A plan on its way to the followers.

Some of its objects stand for state that a runner keeps as long as they live. Those travel as *handles*, and a
follower's twin of one lives until the leader says that its own has gone.
"""

import itertools
import weakref
from array import array
from collections import deque
from typing import Any

from msgspec.structs import replace

from splitserve.protocol.requests import Inspection, Picture
from splitserve.runner.ranks.orders import SentExtras, SentPlacement, SentSetup, Step, Tail
from splitserve.scheduler.adapters import SlottedAdapter
from splitserve.scheduler.pictures import Encoding, Placement
from splitserve.scheduler.step import PageGrant, RowExtras, RowSetup, StepPlan


class Handles:
    """The leader's. Any thread may use it."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._dropped: deque[int] = deque()

    def reserve(self) -> int:
        """The caller either binds or drops it."""
        return next(self._counter)

    def bind(self, thing: object, handle: int) -> None:
        self._numbers[thing] = handle
        weakref.finalize(thing, self.drop, handle)

    def drop(self, handle: int) -> None:
        self._dropped.append(handle)

    def of(self, thing: object) -> int:
        if thing not in self._numbers:
            self.bind(thing, self.reserve())
        return self._numbers[thing]

    def take_dropped(self) -> list[int]:
        return [self._dropped.popleft() for _ in range(len(self._dropped))]


def pack_plan(plan: StepPlan, tails: list[Tail], handles: Handles) -> Step:
    return Step(
        [_pack_setup(setup, handles) for setup in plan.setups],
        [(group, row, first_index, list(page_ids)) for group, row, first_index, page_ids in plan.grants],
        list(plan.rows),
        list(plan.num_new_tokens),
        list(plan.max_lengths),
        [_pack_placement(placement, handles) for placement in plan.placements],
        plan.draft,
        tails,
        handles.take_dropped(),
    )


class Unpacker:
    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}  # by handle
        self._extras: dict[int, RowExtras | None] = {}  # by row, so that they live as long as their request has it

    def plan_of(self, step: Step) -> StepPlan:
        for handle in step.dropped:
            self.twins.pop(handle, None)
        setups, placements = list(map(self._setup, step.setups)), list(map(self._placement, step.placements))
        grants = list(itertools.starmap(PageGrant, step.grants))
        return StepPlan(setups, grants, step.rows, step.num_new_tokens, step.max_lengths, placements, step.draft)

    def _setup(self, sent: SentSetup) -> RowSetup:
        extras = self._extras[sent.row] = _unpack_extras(sent.extras) if sent.extras else None
        adapter = SlottedAdapter(sent.adapter[0], self.twins[sent.adapter[1]]) if sent.adapter else None
        token_ids = array("I", sent.token_ids)
        first = sent.row, token_ids, sent.num_computed_tokens, sent.sampling
        return RowSetup(*first, extras, adapter, sent.num_prompt_tokens, sent.pictures)

    def _placement(self, sent: SentPlacement) -> Placement:
        encoding = self.twins.setdefault(sent.encoding, Encoding(sent.picture.num_tokens))
        return Placement(sent.item, sent.offset, sent.picture, range(*sent.tokens), encoding, sent.is_new)


def _pack_setup(setup: RowSetup, handles: Handles) -> SentSetup:
    return SentSetup(
        setup.row,
        array("I", setup.token_ids).tobytes(),
        setup.num_computed_tokens,
        setup.sampling,
        _pack_extras(setup.extras) if setup.extras else None,
        (setup.adapter.slot, handles.of(setup.adapter.adapter)) if setup.adapter else None,
        setup.num_prompt_tokens,
        list(map(_without_pixels, setup.pictures)),
    )


def _pack_extras(extras: RowExtras) -> SentExtras:
    position = extras.inspection.prompt_position if extras.inspection else None
    return SentExtras(extras.num_prompt_tokens, position, extras.prompt_embeds, extras.num_second_tokens)


def _unpack_extras(sent: SentExtras) -> RowExtras:
    return RowExtras(
        sent.num_prompt_tokens,
        inspection=Inspection(prompt_position=sent.prompt_position) if sent.prompt_position else None,
        prompt_embeds=sent.prompt_embeds,
        num_second_tokens=sent.num_second_tokens,
    )


def _pack_placement(placement: Placement, handles: Handles) -> SentPlacement:
    item, offset, picture, tokens, encoding, is_new = placement
    picture = picture if is_new else _without_pixels(picture)
    return SentPlacement(item, offset, picture, (tokens.start, tokens.stop), handles.of(encoding), is_new)


def _without_pixels(picture: Picture) -> Picture:
    return replace(picture, pixels=b"")
