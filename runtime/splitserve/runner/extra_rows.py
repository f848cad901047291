"""The host's side of the rows that need more than a plain draw, and where those stand in a step."""

from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from splitserve.protocol.requests import Shaping
from splitserve.runner.guided import GuidedAnswer
from splitserve.runner.layout import StepLayout
from splitserve.runner.staging import PendingTokens
from splitserve.scheduler.step import RowExtras, RowSetup, StepPlan


class ExtraRow:
    def __init__(self, setup: RowSetup, extras: RowExtras) -> None:
        self.index = setup.row
        self.first_token_ids = setup.token_ids  # those that it was set up with
        self.num_prompt_tokens = extras.num_prompt_tokens
        self.stop_token_ids = np.array(extras.stop_token_ids, np.int64)
        self.inspection = extras.inspection
        self.prompt_embeds = extras.prompt_embeds
        self.shaping = extras.shaping or Shaping()
        self.biased_ids = np.array(list(self.shaping.logit_bias), np.int64)
        self.biases = np.array(list(self.shaping.logit_bias.values()), np.float32)
        self.guided = GuidedAnswer(extras.guide, setup.token_ids[extras.num_prompt_tokens :]) if extras.guide else None
        self.is_shaped = bool(extras.shaping or extras.guide)
        self._num_computed_tokens = setup.num_computed_tokens
        self._last_round: tuple[PendingTokens, int] | None = None

    def advance(self, num_tokens: int) -> tuple[int, int]:
        """The positions that its next step begins and ends at. After a round, this waits to learn them."""
        if self._last_round is not None:
            (answers, entry), self._last_round = self._last_round, None
            self._num_computed_tokens += int(answers.by_entry()[entry, 0]) - 1
        self._num_computed_tokens += num_tokens
        return self._num_computed_tokens - num_tokens, self._num_computed_tokens

    def expect_round(self, answers: PendingTokens, entry: int) -> None:
        self._last_round = answers, entry


class ExtraEntry(NamedTuple):
    row: ExtraRow
    item: int  # within the plan
    place: int  # among the step's entries
    first_token: int  # within the step
    start: int  # the positions in its row that the step computes
    end: int

    @property
    def draws(self) -> bool:
        """Whether the step catches the row up, so that its sample counts."""
        return self.end >= len(self.row.first_token_ids)

    @property
    def num_output_tokens(self) -> int:
        return self.end - self.row.num_prompt_tokens


class ExtraRows:
    def __init__(self) -> None:
        self._owners: WeakKeyDictionary[RowExtras, ExtraRow] = WeakKeyDictionary()
        self._rows: WeakValueDictionary[int, ExtraRow] = WeakValueDictionary()

    def entries_in(self, plan: StepPlan, layout: StepLayout) -> list[ExtraEntry]:
        for setup in plan.setups:
            if setup.extras is None:
                self._rows.pop(setup.row, None)
            else:
                self._owners[setup.extras] = self._rows[setup.row] = ExtraRow(setup, setup.extras)
        if not self._rows:
            return []
        rows = dict(self._rows.items())
        indices, token_ends = layout.entry_of_item.tolist(), layout.token_ends.tolist()
        items = zip(plan.rows, plan.num_new_tokens, indices, strict=True)
        return [
            ExtraEntry(rows[row], item, index, token_ends[index] - num_tokens, *rows[row].advance(num_tokens))
            for item, (row, num_tokens, index) in enumerate(items)
            if row in rows
        ]
