"""Lays a plan's items out as the entries of a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from splitserve.runner.staging import Integers, upload
from splitserve.scheduler.step import StepPlan
from splitserve_kernels.operands import Entries, FreshPrompt


class StepSize(NamedTuple):
    """What a step holds, or what a CUDA graph has room for."""

    num_tokens: int
    num_entries: int
    num_decodes: int
    num_prefills: int

    def has_room_for(self, step: "StepSize") -> bool:
        return all(room >= needed for room, needed in zip(self, step, strict=True))

    @property
    def num_row_words(self) -> int:
        """Rounded up, so that the token starts which follow the rows are aligned alike in every step."""
        return -(-self.num_entries // 4) * 4

    def entries(self, words: torch.Tensor, fresh_prompts: tuple[FreshPrompt, ...] = ()) -> Entries:
        """A view of what `StepLayout.words` made for this size."""
        rows, token_starts = words[: self.num_entries], words[self.num_row_words :]
        return Entries(rows, token_starts, self.num_tokens, self.num_decodes, self.num_prefills, fresh_prompts)


def padding_entries(device: torch.device) -> Entries:
    """A step of one token that belongs to no row. It changes no row and no page."""
    nothing = torch.zeros(4, dtype=torch.int32, device=device)
    return Entries(nothing[:1], nothing[:2], 1, 1, 0)


@dataclass(frozen=True, slots=True)
class StepLayout:
    """Entries of one token come first, and the longest first, so that no long sequence is left to finish alone."""

    size: StepSize
    entry_of_item: Integers
    rows: Integers
    token_ends: Integers
    max_lengths: Integers

    @classmethod
    def of(cls, plan: StepPlan) -> "StepLayout":
        items = np.array([plan.rows, plan.num_new_tokens, plan.max_lengths], np.int32)
        is_prefill = items[1] > 1
        order = np.lexsort((-items[2], is_prefill))
        rows, num_new_tokens, max_lengths = items[:, order]
        token_ends, num_prefills = num_new_tokens.cumsum(), int(np.count_nonzero(is_prefill))
        size = StepSize(int(token_ends[-1]), len(rows), len(rows) - num_prefills, num_prefills)
        return cls(size, order.argsort(), rows, token_ends, max_lengths)

    def words(self, size: StepSize) -> Integers:
        """The rows and then the token starts, padded to `size`."""
        words = np.zeros(size.num_row_words + size.num_entries + 1, np.int32)
        words[: len(self.rows)] = self.rows
        token_ends = words[size.num_row_words + 1 :]
        token_ends[: len(self.rows)] = self.token_ends
        token_ends[len(self.rows) :] = self.size.num_tokens
        return words

    def upload(self, device: torch.device) -> Entries:
        """For a step that replays no graph."""
        return self.size.entries(upload(self.words(self.size), device), self.fresh_prompts())

    def fresh_prompts(self) -> tuple[FreshPrompt, ...]:
        num_new_tokens = np.diff(self.token_ends, prepend=0)
        return tuple(
            FreshPrompt(entry, int(self.token_ends[entry] - num_new_tokens[entry]), int(num_new_tokens[entry]))
            for entry in np.flatnonzero(num_new_tokens == self.max_lengths).tolist()
        )
