"""The rows of a round that need more than a plain draw.

What shapes a draw depends on the tokens before it. So these rows go down their trees a level at a time, with the very
draws that plain steps would make. No grammar or processor ever sees a draft that is not accepted.
"""

from collections.abc import Sequence

import numpy as np
import torch

from splitserve.runner.extra_rows import ExtraEntry
from splitserve.runner.forward import Forward
from splitserve.runner.inspection import Table, logprobs_of
from splitserve.runner.shaping import shape_logits
from splitserve.runner.speculation.rounds import Verified
from splitserve.runner.speculation.trees import draws_at
from splitserve.runner.staging import Integers, PendingTokens, upload
from splitserve_kernels.operands import Verdict


@torch.inference_mode()
def redraw_paths(forward: Forward, verified: Verified, entries: Sequence[ExtraEntry]) -> dict[int, str]:
    """Replaces the samples of the entries that are shaped. Returns the failures of their guides, by item."""
    entries = [entry for entry in entries if entry.row.is_shaped]
    if not entries:
        return {}
    (tree, computed, samples), device = verified, forward.pool.device
    # Each by itself, since a kernel compiles anew for a pointer of another alignment.
    places, rows, ends = (
        upload(np.array(column, np.int32), device)
        for column in zip(*((entry.place, entry.row.index, entry.end) for entry in entries), strict=True)
    )
    all_logits = computed.logits.view(*samples.shape, -1)
    draft_ids, parents, is_sound = tree.token_ids[places], tree.parents[places], samples[places] >= 0
    is_sound_child = is_sound & (tree.depths[places] > 0)
    redrawn, nodes = torch.full_like(draft_ids, -1), torch.zeros_like(places, dtype=torch.int64)[:, None]
    is_going, first_failures = is_sound[:, :1], {}
    for level in range(tree.depth + 1):
        drawing = [entry._replace(place=index, end=entry.end + level) for index, entry in enumerate(entries)]
        if level and any(entry.row.guided for entry in entries):
            drawing = [entry for entry, goes in zip(drawing, is_going[:, 0].tolist(), strict=True) if goes]
            if not drawing:
                break
        draws = draws_at(computed.context.batch, rows, ends + level)
        logits = all_logits[places, nodes[:, 0]].float()
        failures = shape_logits(logits, drawing, forward.rows, forward.kernels)
        sampled = forward.kernels.sample(logits, draws, forward.rows)
        forward.rows.tokens[rows, draws.lengths] = sampled  # for the next level's penalties
        if not level:
            first_failures = failures
        elif failures:  # the answer may have ended before it. If not, the guide fails the next step as well
            is_going = is_going.index_fill(
                0, upload(np.array([e.place for e in drawing if e.item in failures]), device), False
            )
        redrawn.scatter_(1, nodes, sampled[:, None].where(is_going, redrawn.gather(1, nodes)))
        _tell_guides(drawing, sampled)
        matches = is_sound_child & (parents == nodes) & (draft_ids == sampled[:, None]) & is_going
        is_going, nodes = matches.any(1, keepdim=True), matches.byte().argmax(1, keepdim=True)
    samples[places] = redrawn
    return first_failures


def _tell_guides(entries: Sequence[ExtraEntry], sampled: torch.Tensor) -> None:
    if guided := [(entry.row.guided, entry.place) for entry in entries if entry.row.guided]:
        tokens = PendingTokens.download(sampled, np.empty(0, np.int64), used_graph=False)
        for answer, place in guided:
            answer.expect(tokens, place)


class PathRecords:
    """The records of a round's accepted tokens."""

    @torch.inference_mode()
    def __init__(self, forward: Forward, verified: Verified, verdict: Verdict, entries: Sequence[ExtraEntry]) -> None:
        self._entries = [(entry, entry.row.inspection) for entry in entries if entry.row.inspection]
        self._num_levels = verdict.paths.shape[1]
        if self._entries:
            computed = verified.computed
            places = upload(np.array([entry.place for entry, _ in self._entries]), forward.pool.device)
            tokens = (places[:, None] * verified.samples.shape[1] + verdict.paths[places]).flatten()
            inspections = [inspection for _, inspection in self._entries for _ in range(self._num_levels)]
            inputs = (
                logprobs_of(computed.logits[tokens]),
                computed.hidden[tokens],
                verdict.answers[places, 1:].flatten(),
            )
            self._table = Table.of(inspections, *inputs, forward.model)

    def by_item(self, counts: Integers) -> dict[int, bytes]:
        """`counts` has the tokens that each entry has gained."""
        starts = range(0, len(self._entries) * self._num_levels, self._num_levels)
        return {
            entry.item: self._table.pack(inspection, slice(start, start + counts[entry.place]))
            for start, (entry, inspection) in zip(starts, self._entries, strict=True)
        }
