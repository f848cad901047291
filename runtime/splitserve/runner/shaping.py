"""Changes a step's logits as its requests ask. `logits` is always contiguous float32, [entry, token id].

Penalties read the tokens from the device's rows, so only guides make the host wait.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from splitserve.runner.extra_rows import ExtraEntry
from splitserve.runner.staging import upload
from splitserve_kernels.operands import Rows
from splitserve_kernels.suite import Kernels

MAX_GATHERED_TOKENS = 2**21  # of rows, at once
HELD_BACK = -1e30  # finite, so that a token still wins where a grammar rules out all others


def shape_logits(logits: torch.Tensor, entries: Sequence[ExtraEntry], rows: Rows, kernels: Kernels) -> dict[int, str]:
    """`entries` are those that draw. Returns the failures of their guides, by item."""
    _penalize_repetition(logits, entries, rows)
    _penalize_frequency(logits, entries, rows)
    _add_biases(logits, entries)
    return _steer(logits, entries, kernels)


def _penalize_repetition(logits: torch.Tensor, entries: Sequence[ExtraEntry], rows: Rows) -> None:
    # The ids under embeddings are placeholders.
    spans = [
        (entry, entry.row.num_prompt_tokens if entry.row.prompt_embeds else 0, (entry.row.shaping.repetition_penalty,))
        for entry in entries
        if entry.row.shaping.repetition_penalty != 1
    ]
    for cells, _, (penalty,) in _cells_of_tokens(logits, spans, rows):
        values = logits.take(cells)
        logits.put_(cells, torch.where(values > 0, values / penalty, values * penalty))


def _penalize_frequency(logits: torch.Tensor, entries: Sequence[ExtraEntry], rows: Rows) -> None:
    spans = [
        (entry, entry.row.num_prompt_tokens, penalties)
        for entry in entries
        if any(penalties := (entry.row.shaping.frequency_penalty, entry.row.shaping.presence_penalty))
    ]
    for cells, is_real, (frequency, presence) in _cells_of_tokens(logits, spans, rows):
        logits.put_(cells, logits.take(cells) - presence)
        # All that is added to one logit is the same number, so the order of the additions cannot change the sum.
        logits.view(-1).index_add_(0, cells.flatten(), (-frequency * is_real).flatten())


def _cells_of_tokens(
    logits: torch.Tensor, spans: Sequence[tuple[ExtraEntry, int, tuple[float, ...]]], rows: Rows
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A span is an entry, its first position and some settings. For a group of them at a time, this gives:

    - [span, token]: each token's index in the flat logits. Shorter spans are padded with their last token.
    - [span, token]: whether that is no padding.
    - [setting, span, 1].
    """
    spans = [span for span in spans if span[1] < span[0].end]
    if not spans:
        return
    width = max(entry.end - start for entry, start, _ in spans)
    group_size = max(MAX_GATHERED_TOKENS // width, 1)
    for first in range(0, len(spans), group_size):
        group = spans[first : first + group_size]
        places = np.array([(entry.place, entry.row.index, start, entry.end) for entry, start, _ in group])
        settings = np.array([settings for _, _, settings in group], np.float32)
        indices, row_indices, starts, ends = upload(places, logits.device).T[:, :, None]
        positions = starts + torch.arange(width, device=logits.device)
        token_ids = rows.tokens[row_indices, positions.minimum(ends - 1)]
        yield indices * logits.shape[1] + token_ids, positions < ends, upload(settings, logits.device).T[:, :, None]


def _add_biases(logits: torch.Tensor, entries: Sequence[ExtraEntry]) -> None:
    cells, biases = [], []
    for entry in entries:
        row, first_cell = entry.row, entry.place * logits.shape[1]
        if len(row.biases):
            cells.append(first_cell + row.biased_ids)
            biases.append(row.biases)
        if entry.num_output_tokens < row.shaping.min_new_tokens:
            cells.append(first_cell + row.stop_token_ids)
            biases.append(np.full(len(row.stop_token_ids), HELD_BACK, np.float32))
    if cells:
        device = logits.device
        logits.view(-1).index_add_(0, upload(np.concatenate(cells), device), upload(np.concatenate(biases), device))


def _steer(logits: torch.Tensor, entries: Sequence[ExtraEntry], kernels: Kernels) -> dict[int, str]:
    guided = [(entry, entry.row.guided) for entry in entries if entry.row.guided]
    if not guided:
        return {}
    masks = np.full((len(guided), math.ceil(logits.shape[1] / 32)), -1, np.int32)
    failures = {
        entry.item: failure
        for (entry, answer), mask in zip(guided, masks, strict=True)
        if (failure := answer.steer(logits[entry.place], mask))
    }
    indices = np.array([entry.place for entry, _ in guided], np.int32)
    kernels.mask_logits(logits, upload(indices, logits.device), upload(masks, logits.device))
    return failures
