"""The `Runner` of a model that attends to pictures across.

To the scheduler, a request is its pictures' positions and then its text. This fills the pictures' pages by itself, and
passes on a plan of the text alone. So the rows, the kernels and the graphs are those of any decoder.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from msgspec.structs import replace

from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.staging import PendingTokens
from splitserve.scheduler.pictures import Placement, text_start
from splitserve.scheduler.step import PageGrant, PendingStep, RowExtras, RowSetup, StepPlan, StepResult

Item = TypeVar("Item")


class Beginning(NamedTuple):
    """Of a row whose text has had no step yet."""

    setup: RowSetup
    grants: list[PageGrant]

    @property
    def page_ids(self) -> Sequence[int]:
        """A row's first grant covers all its known tokens."""
        return self.grants[0].page_ids


@dataclass(frozen=True)
class TileRunner(ModelRunner):
    # Shared with the copies that have graphs or adapters.
    _text_starts: dict[int, int] = field(default_factory=dict)  # by row
    _beginnings: dict[int, Beginning] = field(default_factory=dict)
    _text_extras: WeakKeyDictionary[RowExtras, RowExtras] = field(default_factory=WeakKeyDictionary)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        super().grant(list(map(self._text_grant, grants)))

    def submit(self, plan: StepPlan) -> PendingStep:
        for setup in plan.setups:
            self._text_starts[setup.row] = text_start(setup.pictures)
            self._beginnings[setup.row] = Beginning(setup, [])
        grants: list[PageGrant] = []
        for grant in plan.grants:
            (self._beginnings[grant.row].grants if grant.row in self._beginnings else grants).append(grant)
        for placement in plan.placements:
            self._store(placement, self._beginnings[plan.rows[placement.item]])

        starts = [self._text_starts[row] for row in plan.rows]
        items = [item for item, length in enumerate(plan.max_lengths) if length > starts[item]]
        if items:
            pending = super().submit(self._text_of(plan, items, grants))
        else:  # whoever waits for this waits for the pages
            nothing = self.forward.rows.num_known.new_zeros(1)
            pending = PendingTokens.download(nothing, np.zeros(0, np.int64), used_graph=False)
        return PendingText(pending, items, starts)

    @torch.inference_mode()
    def _store(self, placement: Placement, beginning: Beginning) -> None:
        forward, setup = self.forward, beginning.setup
        assert self.vision is not None
        assert forward.tiles is not None
        embeddings = self.vision.embeddings_of(placement)
        num_patches = embeddings.shape[0] * embeddings.shape[1]
        rows = None if setup.adapter is None else forward.rows.num_known.new_full((num_patches,), setup.row)
        first = placement.picture.position + placement.tokens.start
        forward.tiles.store(embeddings, beginning.page_ids, first, forward.encoder_context(rows))

    def _text_of(self, plan: StepPlan, items: Sequence[int], grants: Sequence[PageGrant]) -> StepPlan:
        assert self.forward.tiles is not None
        rows = [plan.rows[item] for item in items]
        beginnings = [self._beginnings.pop(row) for row in rows if row in self._beginnings]
        setups = [self._text_setup(each.setup) for each in beginnings]
        self.forward.tiles.update(setups, [each.page_ids[: self._first_page(each.setup.row)] for each in beginnings])
        grants = [*grants, *(grant for each in beginnings for grant in each.grants)]
        lengths = [plan.max_lengths[item] - self._text_starts[row] for item, row in zip(items, rows, strict=True)]
        counts = [min(plan.num_new_tokens[item], length) for item, length in zip(items, lengths, strict=True)]
        return StepPlan(setups, list(map(self._text_grant, grants)), rows, counts, lengths)

    def _text_setup(self, setup: RowSetup) -> RowSetup:
        start, extras = self._text_starts[setup.row], setup.extras
        if start and extras:
            inspection, num_prompt_tokens = extras.inspection, extras.num_prompt_tokens - start
            if inspection and inspection.prompt_position:
                inspection = replace(inspection, prompt_position=inspection.prompt_position - start)
            own = dataclasses.replace(extras, num_prompt_tokens=num_prompt_tokens, inspection=inspection)
            extras = self._text_extras[extras] = own
        return setup._replace(
            token_ids=setup.token_ids[start:],
            num_computed_tokens=max(setup.num_computed_tokens - start, 0),
            num_prompt_tokens=setup.num_prompt_tokens - start,
            extras=extras,
        )

    def _text_grant(self, grant: PageGrant) -> PageGrant:
        index = grant.first_index - self._first_page(grant.row)
        return grant._replace(first_index=max(index, 0), page_ids=grant.page_ids[max(-index, 0) :])

    def _first_page(self, row: int) -> int:
        return self._text_starts[row] // self.capacity.page_size


@dataclass(frozen=True)
class PendingText:
    pending: PendingStep
    items: Sequence[int]  # of the whole plan, for each of the text's
    text_starts: Sequence[int]  # for each of the whole plan's

    def result(self) -> StepResult:
        result = self.pending.result()
        token_ids = dict(zip(self.items, result.token_ids, strict=True))
        return dataclasses.replace(
            result,
            token_ids=[token_ids.get(item, [0]) for item in range(len(self.text_starts))],
            records=self._by_item(result.records),
            prompt_records={
                item: replace(records, position=records.position + self.text_starts[item])
                for item, records in self._by_item(result.prompt_records).items()
            },
            failures=self._by_item(result.failures),
            nan_entries=[self.items[item] for item in result.nan_entries],
        )

    def _by_item(self, values: Mapping[int, Item]) -> dict[int, Item]:
        return {self.items[item]: value for item, value in values.items()}
