"""The `Runner` of an engine that has adapters enabled."""

import dataclasses
from dataclasses import dataclass

import torch

from splitserve.layers.adapters import SlotMemory
from splitserve.runner.adapters import NO_SLOT, RowAdapters, SlotFiller
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.model_runner import ModelRunner
from splitserve.scheduler.step import Capacity, PendingStep, Runner, StepPlan


def with_adapters(plain: ModelRunner, memory: SlotMemory) -> ModelRunner:
    """A runner on the same rows and pages, with no graphs yet."""
    row_slots = torch.full((plain.capacity.num_rows,), NO_SLOT, dtype=torch.int32, device=plain.forward.pool.device)
    forward = dataclasses.replace(plain.forward, adapters=RowAdapters(memory.weights, row_slots))
    return dataclasses.replace(plain, forward=forward, graphs=StepGraphs())


@dataclass(frozen=True)
class AdaptedRunner:
    capacity: Capacity
    plain: Runner
    adapted: Runner
    filler: SlotFiller

    @classmethod
    def of(cls, plain: Runner, adapted: Runner, rows: RowAdapters, memory: SlotMemory) -> "AdaptedRunner":
        capacity = dataclasses.replace(plain.capacity, num_adapter_slots=memory.num_slots)
        return cls(capacity, plain, adapted, SlotFiller(memory, rows))

    def submit(self, plan: StepPlan) -> PendingStep:
        return (self.adapted if self.filler.prepare(plan) else self.plain).submit(plan)
