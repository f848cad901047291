import pytest
import torch

from kernel_cases import Step, integers
from splitserve_kernels import rows, rows_twin


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("page_size", [1, 16])
def test_batch_preparation_matches_its_twin(padding, page_size):
    step = Step([(31, 1), (0, 1), (0, 1100), (17, 5)], page_size, padding, num_groups=2)
    batch = rows.prepare_batch(step.entries, step.rows)
    for name in ("lengths", "last_tokens", "token_ids", "positions", "slots"):
        assert torch.equal(getattr(batch, name), getattr(step.batch, name)), name
    assert batch.positions[:4].tolist() == [31, 0, 0, 1]


@pytest.mark.parametrize("advance_rows", [rows.advance_rows, rows_twin.advance_rows])
@pytest.mark.parametrize("num_unscheduled", [0, 4])
def test_a_row_grows_only_once_it_has_caught_up(advance_rows, num_unscheduled):
    step = Step([(31, 1), (0, 6)], padding=2, num_unscheduled=num_unscheduled)
    expected = step.copy_of_rows()
    for row, length, token_id in zip(step.row_ids, step.lengths, (2001, 2002), strict=True):
        expected.num_computed[row] = length
        if not num_unscheduled:
            expected.tokens[row, length], expected.num_known[row] = token_id, length + 1
    advance_rows(step.batch, integers([2001, 2002, 2003, 2004]), step.rows)
    for name in ("tokens", "num_known", "num_computed"):
        assert torch.equal(getattr(step.rows, name), getattr(expected, name)), name
