"""The `Runner` of an engine that speculates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from splitserve.runner.graphs import StepGraphs
from splitserve.runner.layout import StepLayout
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.speculation.extra_round import PathRecords, redraw_paths
from splitserve.runner.speculation.rounds import Round, Verified
from splitserve.runner.staging import PendingTokens
from splitserve.scheduler.step import Capacity, DraftShape, PendingStep, StepPlan, StepResult
from splitserve_kernels.operands import Verdict


@dataclass(frozen=True)
class PendingRound:
    answers: PendingTokens  # as in a `Verdict`
    records: PathRecords
    failures: Mapping[int, str]

    def result(self) -> StepResult:
        by_entry = self.answers.by_entry()
        by_item = by_entry[self.answers.entry_of_item]
        return StepResult(
            [token_ids[:count] for count, *token_ids in by_item.tolist()],
            self.answers.used_graph,
            self.records.by_item(by_entry[:, 0]),
            failures=self.failures,
            nan_entries=np.flatnonzero(by_item[:, 1] < 0).tolist(),
        )


@dataclass(frozen=True)
class SpeculativeRunner:
    capacity: Capacity
    plain: ModelRunner  # whose steps the proposer follows
    rounds: Mapping[DraftShape, Round]
    graphs: Mapping[DraftShape, StepGraphs[Verified, Verdict]]

    def submit(self, plan: StepPlan) -> PendingStep:
        if plan.draft is None:
            return self.plain.submit(plan)
        self.plain.grant(plan.grants)
        layout, halves = StepLayout.of(plan), self.rounds[plan.draft]
        graph = self.graphs[plan.draft].find(layout.size)
        verified = halves.compute(layout.upload(halves.device)) if graph is None else graph.compute(layout)
        entries = self.plain.extra_rows.entries_in(plan, layout)  # only now, as it may wait for the round before
        failures = redraw_paths(halves.forward, verified, entries)
        verdict = halves.finish(verified) if graph is None else graph.finish()
        records = PathRecords(halves.forward, verified, verdict, entries)
        answers = PendingTokens.download(verdict.answers, layout.entry_of_item, used_graph=graph is not None)
        for entry in entries:
            entry.row.expect_round(answers, entry.place)
        return PendingRound(answers, records, failures)
