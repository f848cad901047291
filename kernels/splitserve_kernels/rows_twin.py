import torch
from torch.nn import functional

from splitserve_kernels.operands import Batch, Entries, Rows


def prepare_batch(entries: Entries, rows: Rows) -> Batch:
    starts, num_new = entries.token_starts, entries.token_starts.diff()
    first_positions = rows.num_computed[entries.rows] * (num_new > 0)
    owners = torch.repeat_interleave(num_new)
    token_rows = entries.rows[owners]
    indices = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
    positions = first_positions[owners] + indices - starts[owners]
    pages = rows.page_tables[:, token_rows, positions // rows.page_size]
    slots = torch.where(num_new[owners] > 1, pages * rows.page_size + positions % rows.page_size, -1)
    padding = (0, entries.num_tokens - len(owners))
    return Batch(
        entries,
        lengths=first_positions + num_new,
        last_tokens=(starts[1:] - 1).clamp(min=0),
        token_ids=functional.pad(rows.tokens[token_rows, positions], padding),
        positions=functional.pad(positions, padding),
        slots=functional.pad(slots, padding, value=-1),
    )


def advance_rows(batch: Batch, sampled: torch.Tensor, rows: Rows) -> None:
    real = batch.lengths > 0
    rows.num_computed[batch.entries.rows[real]] = batch.lengths[real]
    caught_up = real & (batch.lengths == rows.num_known[batch.entries.rows])
    grown_rows, lengths = batch.entries.rows[caught_up], batch.lengths[caught_up]
    rows.tokens[grown_rows, lengths] = sampled[caught_up]
    rows.num_known[grown_rows] = lengths + 1
