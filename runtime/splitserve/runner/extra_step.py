"""A step in which some rows need more than a plain draw. Their neighbours get the tokens that they would get anyway."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from splitserve.runner.extra_rows import ExtraEntry
from splitserve.runner.forward import Computed, Embeds, Forward
from splitserve.runner.graphs import StepGraph
from splitserve.runner.inspection import DrawRecords, PendingPromptRecords, inspected_positions
from splitserve.runner.layout import StepLayout
from splitserve.runner.shaping import shape_logits
from splitserve.runner.staging import PendingTokens, upload
from splitserve.scheduler.step import StepResult


@dataclasses.dataclass(frozen=True)
class PendingExtraStep:
    tokens: PendingTokens
    records: DrawRecords
    prompt_records: Mapping[int, PendingPromptRecords]
    failures: Mapping[int, str]

    def result(self) -> StepResult:
        return dataclasses.replace(
            self.tokens.result(),
            records=self.records.by_item(),
            prompt_records={item: pending.result() for item, pending in self.prompt_records.items()},
            failures=self.failures,
        )


@torch.inference_mode()
def run_extra_step(
    forward: Forward,
    graph: StepGraph[Computed, torch.Tensor] | None,
    layout: StepLayout,
    entries: Sequence[ExtraEntry],
    pictures: Sequence[Embeds],
) -> PendingExtraStep:
    device = forward.pool.device
    embeds = [*pictures, *(_embeds(entry, device) for entry in entries if _has_embeds(entry))]
    inspected = [entry for entry in entries if inspected_positions(entry)]
    graph = None if embeds or inspected else graph
    if graph is None:
        computed = forward.compute(layout.upload(device), embeds, every_token=bool(inspected))
    else:
        computed = graph.compute(layout)
    prompt_records = {entry.item: PendingPromptRecords(entry, computed, forward.model) for entry in inspected}

    drawing = [entry for entry in entries if entry.draws]
    records = DrawRecords(drawing, computed, forward.model)
    logits = computed.logits.float()  # 16 bits would round a small penalty away
    failures = shape_logits(logits, drawing, forward.rows, forward.kernels)
    sampled = forward.finish(computed._replace(logits=logits))
    records.download(sampled)
    tokens = PendingTokens.download(sampled, layout.entry_of_item, used_graph=graph is not None)
    for entry in drawing:
        if entry.row.guided:
            entry.row.guided.expect(tokens, entry.place)
    return PendingExtraStep(tokens, records, prompt_records, failures)


def _has_embeds(entry: ExtraEntry) -> bool:
    return bool(entry.row.prompt_embeds) and entry.start < entry.row.num_prompt_tokens


def _embeds(entry: ExtraEntry, device: torch.device) -> Embeds:
    prompt = np.frombuffer(entry.row.prompt_embeds, "<f4").reshape(entry.row.num_prompt_tokens, -1)
    return Embeds(entry.first_token, upload(prompt[entry.start : entry.end].copy(), device))
