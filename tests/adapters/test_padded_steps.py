"""A step that is padded to a CUDA graph's size, which only a GPU would run."""

from types import SimpleNamespace

import pytest
import torch

from splitserve.runner.adapters import RowAdapters
from splitserve.runner.layout import StepLayout, StepSize
from splitserve.scheduler.step import StepPlan


@pytest.mark.parametrize(
    ("num_new_tokens", "size", "token_slots"),
    [
        ([1, 1, 1], StepSize(4, 4, 4, 0), [5, -1, 7, -1]),
        ([1, 1, 3], StepSize(6, 6, 6, 2), [5, -1, 7, 7, 7, -1]),
        ([1, 3, 2], StepSize(8, 3, 3, 2), [5, -1, -1, -1, 7, 7, -1, -1]),
    ],
)
def test_tokens_get_their_rows_slots_and_padding_gets_none(num_new_tokens, size, token_slots):
    layout = StepLayout.of(StepPlan([], [], [0, 2, 1], num_new_tokens, max_lengths=[30, 20, 10]))
    entries = size.entries(torch.from_numpy(layout.words(size)))
    batch = SimpleNamespace(entries=entries, lengths=entries.token_starts.diff())
    step = RowAdapters({}, torch.tensor([5, 7, -1], dtype=torch.int32)).for_step(batch)
    assert step.slots.tolist() == token_slots
    assert step.entry_slots.tolist() == [5, -1, 7, *[-1] * (size.num_entries - 3)]
