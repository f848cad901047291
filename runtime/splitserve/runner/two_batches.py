"""Two-batch overlap: a pass as two halves that take turns, so that one computes while the other's tokens travel.

Each half runs the unchanged model as a coroutine, and gives way at `StepContext.pause`. The first is always ahead, so
the second finds the KV of a prompt that was cut in two.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from splitserve.distributed.peers import Peers
from splitserve.layers.context import StepContext
from splitserve.models.decoder import Decoder
from splitserve.runner.layout import padding_entries
from splitserve.runner.staging import upload
from splitserve_kernels.operands import Batch, Entries, Rows

MakeContext = Callable[[Batch, Mapping[int, Tensor]], StepContext]


def find_cut(token_starts: Sequence[int], threshold: float) -> int:
    """The first token of the second half, or 0 if there can be none."""
    total = token_starts[-1]
    middle, cut = total // 2, min(token_starts, key=lambda start: abs(2 * start - total))
    # A piece of one token would have to stand among the decodes.
    can_cut_prompt = min(abs(start - middle) for start in token_starts) > 1
    if can_cut_prompt and min(cut, total - cut) < threshold * total:
        return middle
    return cut if cut < total else 0


@dataclass(frozen=True)
class TwoBatches:
    holders: Peers  # of the experts. All must make the same number of passes
    threshold: float

    def run(
        self, model: Decoder, hidden: Tensor, context: StepContext, last_only: bool, rows: Rows, make: MakeContext
    ) -> Tensor:
        """As the model itself. A step of drafts is never cut, and gets padding for its second half if it needs one."""
        entries, kernels = context.batch.entries, context.kernels
        with self.holders.awaited():
            starts = entries.token_starts.tolist()
            cut = find_cut(starts, self.threshold) if context.batch.ancestors is None else 0
            does_any_cut = self.holders.sum(entries.rows.new_tensor([cut])).item()
        if not does_any_cut:
            return model.forward(hidden, context, last_only)
        if cut:
            batches = [
                kernels.prepare_batch(*_part(entries, starts, rows, *ends)) for ends in pairwise((0, cut, starts[-1]))
            ]
            sides = slice(cut), slice(cut, None)
            halves = [
                (hidden[side].clone(), make(batch, {layer: tap[side] for layer, tap in context.taps.items()}))
                for side, batch in zip(sides, batches, strict=True)
            ]
        else:
            padding, nothing = kernels.prepare_batch(padding_entries(hidden.device), rows), torch.zeros_like(hidden[:1])
            halves = [(hidden, context), (nothing, make(padding, dict.fromkeys(context.taps, nothing.clone())))]
        outputs = torch.cat(_take_turns(model, halves))[: len(hidden)]
        return context.keep_last_tokens(outputs) if last_only else outputs


def _part(entries: Entries, starts: list[int], rows: Rows, first: int, end: int) -> tuple[Entries, Rows]:
    """Of a step, the tokens from `first` on."""
    first_entry, end_entry = bisect.bisect_right(starts, first) - 1, bisect.bisect_left(starts, end)
    own_starts = (np.clip(starts[first_entry : end_entry + 1], first, end) - first).astype(np.int32)
    own_rows, num_decodes = entries.rows[first_entry:end_entry].clone(), int(np.count_nonzero(np.diff(own_starts) == 1))
    if num_earlier := first - starts[first_entry]:
        rows = replace(rows, num_computed=rows.num_computed.clone())
        rows.num_computed[own_rows[:1]] += num_earlier
    part = Entries(own_rows, upload(own_starts, own_rows.device), end - first, num_decodes, len(own_rows) - num_decodes)
    return part, rows


def _take_turns(model: Decoder, halves: Sequence[tuple[Tensor, StepContext]]) -> list[Tensor]:
    pause, outputs = getcurrent().switch, {}

    def run(index: int, hidden: Tensor, context: StepContext) -> None:
        outputs[index] = model(hidden, replace(context, pause=pause), False)

    runs = [greenlet(run) for _ in halves]
    for index, each in enumerate(runs):
        each.switch(index, *halves[index])
    while runs := [each for each in runs if not each.dead]:
        for each in runs:
            each.switch()
    return [outputs[index] for index in range(len(halves))]
