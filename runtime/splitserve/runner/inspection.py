"""Makes the records that requests ask for: logprobs and hidden states, of drawn tokens and of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from splitserve.models.decoder import Decoder
from splitserve.protocol.messages import PromptRecords
from splitserve.protocol.requests import Inspection
from splitserve.runner.extra_rows import ExtraEntry
from splitserve.runner.forward import Computed
from splitserve.runner.staging import download, upload

SLICE_TOKENS = 256  # of a prompt that have logits at once, which bounds the memory whatever its length


@dataclass(frozen=True)
class Table:
    """The fields of some records, on their way to the host. Each is [record, ...], as wide as any record needs it."""

    logprob: torch.Tensor
    top_ids: torch.Tensor
    top_logprobs: torch.Tensor
    chosen_logprobs: torch.Tensor
    hidden_state: torch.Tensor

    @classmethod
    def of(
        cls,
        inspections: Sequence[Inspection],
        logprobs: torch.Tensor,
        hidden: torch.Tensor,
        token_ids: torch.Tensor,
        model: Decoder,
    ) -> "Table":
        """There is an inspection for each record, or one for all."""
        chosen_ids = np.zeros((len(inspections), max(len(each.chosen_ids) for each in inspections)), np.int64)
        for ids, inspection in zip(chosen_ids, inspections, strict=True):
            ids[: len(inspection.chosen_ids)] = inspection.chosen_ids
        top = logprobs.topk(max(inspection.num_top for inspection in inspections))
        wants_hidden = any(inspection.hidden_states for inspection in inspections)
        fields = (
            logprobs.gather(1, token_ids.long().clamp(min=0)[:, None]),
            top.indices.int(),
            top.values,
            logprobs.gather(1, upload(chosen_ids, logprobs.device).expand(len(logprobs), -1)),
            (model.norm(hidden) if wants_hidden else hidden[:, :0]).float(),
        )
        return cls(*map(download, fields))

    def pack(self, inspection: Inspection, records: slice) -> bytes:
        """In the order of `record_type`."""
        fields = (
            self.logprob.numpy()[records],
            self.top_ids.numpy()[records, : inspection.num_top],
            self.top_logprobs.numpy()[records, : inspection.num_top],
            self.chosen_logprobs.numpy()[records, : len(inspection.chosen_ids)],
            self.hidden_state.numpy()[records, : None if inspection.hidden_states else 0],
        )
        return np.concatenate([field.view(np.int32) for field in fields], axis=1).tobytes()


class DrawRecords:
    """The records of a step's drawn tokens. It takes the logits before they are shaped, and the tokens after."""

    def __init__(self, entries: Sequence[ExtraEntry], computed: Computed, model: Decoder) -> None:
        self._inspections = {entry.item: entry.row.inspection for entry in entries if entry.row.inspection}
        self._model = model
        self._table: Table | None = None
        self._inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
        if self._inspections:
            indices = np.array([entry.place for entry in entries if entry.row.inspection])
            picked = upload(indices, computed.logits.device)
            self._inputs = picked, logprobs_of(computed.logits[picked]), computed.last_hidden[picked]

    def download(self, sampled: torch.Tensor) -> None:
        if self._inputs is not None:
            (picked, logprobs, hidden), self._inputs = self._inputs, None
            self._table = Table.of(list(self._inspections.values()), logprobs, hidden, sampled[picked], self._model)

    def by_item(self) -> dict[int, bytes]:
        if self._table is None:
            return {}
        return {
            item: self._table.pack(inspection, slice(index, index + 1))
            for index, (item, inspection) in enumerate(self._inspections.items())
        }


class PendingPromptRecords:
    """The records of one entry's part of its prompt. `computed` has every token's hidden state."""

    def __init__(self, entry: ExtraEntry, computed: Computed, model: Decoder) -> None:
        assert entry.row.inspection is not None
        self._inspection = entry.row.inspection
        positions = inspected_positions(entry)
        self._position = positions.start
        self._tables = []
        for start in positions[::SLICE_TOKENS]:
            end = min(start + SLICE_TOKENS, positions.stop)
            first_token = entry.first_token + start - 1 - entry.start
            # A copy, since a kernel compiles anew for a pointer of another alignment.
            hidden = computed.hidden[first_token : first_token + end - start].clone()
            token_ids = upload(np.array(entry.row.first_token_ids[start:end], np.int64), hidden.device)
            logprobs = logprobs_of(model.logits(hidden, computed.context))
            self._tables.append(Table.of([self._inspection], logprobs, hidden, token_ids, model))

    def result(self) -> PromptRecords:
        return PromptRecords(
            self._position, b"".join(table.pack(self._inspection, slice(None)) for table in self._tables)
        )


def inspected_positions(entry: ExtraEntry) -> range:
    """The positions of the prompt whose records come from this entry's tokens."""
    first = entry.row.inspection and entry.row.inspection.prompt_position
    return range(max(first, entry.start + 1), min(entry.end + 1, entry.row.num_prompt_tokens)) if first else range(0)


def logprobs_of(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(1, dtype=torch.float32)
