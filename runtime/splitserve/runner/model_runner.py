"""The `Runner` that runs a model on a torch device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from splitserve.runner.extra_rows import ExtraRows
from splitserve.runner.extra_step import run_extra_step
from splitserve.runner.forward import Computed, Forward
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.layout import StepLayout
from splitserve.runner.rows import DeviceRows
from splitserve.runner.staging import PendingTokens
from splitserve.runner.vision import Vision
from splitserve.scheduler.step import Capacity, PageGrant, PendingStep, StepPlan


@dataclass(frozen=True)
class ModelRunner:
    capacity: Capacity
    rows: DeviceRows
    extra_rows: ExtraRows
    forward: Forward
    graphs: StepGraphs[Computed, torch.Tensor]
    vision: Vision | None = None

    def grant(self, grants: Sequence[PageGrant]) -> None:
        """To rows that have had a step, for a step that another runner makes."""
        self.rows.update((), grants)

    def submit(self, plan: StepPlan) -> PendingStep:
        self.rows.update(plan.setups, plan.grants)
        return self._step(plan)

    def _step(self, plan: StepPlan) -> PendingStep:
        layout = StepLayout.of(plan)
        pictures = self.vision.prepare(plan, layout) if self.vision else ()
        graph = None if pictures else self.graphs.find(layout.size)
        if extra_entries := self.extra_rows.entries_in(plan, layout):
            return run_extra_step(self.forward, graph, layout, extra_entries, pictures)
        if graph is None:
            sampled = self.forward(layout.upload(self.forward.pool.device), pictures)
        else:
            graph.compute(layout)
            sampled = graph.finish()
        return PendingTokens.download(sampled, layout.entry_of_item, used_graph=graph is not None)
