"""The `Runner` that runs a model on a torch device."""

from dataclasses import dataclass

from splitserve.runner.forward import Forward
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.layout import StepLayout
from splitserve.runner.rows import DeviceRows
from splitserve.runner.staging import PendingTokens, upload
from splitserve.scheduler.step import Capacity, StepPlan


@dataclass(frozen=True)
class ModelRunner:
    capacity: Capacity
    rows: DeviceRows
    forward: Forward
    graphs: StepGraphs

    def submit(self, plan: StepPlan) -> PendingTokens:
        self.rows.update(plan.setups, plan.grants)
        layout = StepLayout.of(plan)
        if graph := self.graphs.find(layout.size):
            sampled = graph.replay(layout)
        else:
            words = upload(layout.words(layout.size), self.forward.pool.device)
            sampled = self.forward(layout.size.entries(words, layout.fresh_prompts()))
        return PendingTokens.download(sampled, layout.entry_of_item, used_graph=graph is not None)
