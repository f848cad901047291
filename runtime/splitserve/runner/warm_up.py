"""Made-up steps, which meet every kernel and the peak of memory before a request does."""

import dataclasses
import math
from collections.abc import Sequence

from splitserve.progress import stage, tracked
from splitserve.protocol.requests import Inspection, Sampling, Shaping
from splitserve.runner.inspection import SLICE_TOKENS
from splitserve.runner.model_runner import ModelRunner
from splitserve.scheduler.guides import Guide
from splitserve.scheduler.step import Capacity, PageGrant, RowExtras, RowSetup, Runner, StepPlan

SHAPING = Shaping(repetition_penalty=1.1, frequency_penalty=0.1, logit_bias={0: 1.0})


def run_largest_step(runner: ModelRunner) -> None:
    capacity = runner.capacity
    with stage("Measuring the largest step"):
        runner.submit(_plan(capacity, capacity.max_step_tokens, capacity.num_rows - 1, with_extras=True)).result()


def run_every_kernel(runner: ModelRunner, sizes: Sequence[int]) -> None:
    for size in tracked("Warming up", sorted({min(size, runner.capacity.max_step_tokens) for size in sizes})):
        # A prompt alone, a prompt beside a decode, and decodes alone.
        for num_tokens, num_decodes in ((size, 0), (size + 1, 1), (size, size)):
            runner.submit(_plan(runner.capacity, num_tokens, num_decodes)).result()
        if size <= SLICE_TOKENS:
            runner.submit(_plan(runner.capacity, size, 0, with_extras=True)).result()


def run_every_round(runner: Runner, sizes: Sequence[int]) -> None:
    """`sizes` are as for plain steps. Each row's draft slots are in page 0 too."""
    capacity = runner.capacity
    for shape, costs in tracked("Warming up speculation", capacity.rounds if sizes else ()):
        widths = (1, shape.num_branches, shape.num_nodes)
        counts = {
            min(max(size // width + more, 1), len(costs)) for size in sizes for width in widths for more in (0, 1)
        }
        for count in sorted(counts - {0}) if shape.num_slots + 3 <= capacity.context_length else ():
            first = _plan(capacity, count, count, with_extras=count == 1)
            pages = [0] * math.ceil((1 + shape.num_slots) / capacity.page_size)
            runner.submit(first)
            grants = [grant._replace(page_ids=pages) for grant in first.grants]
            plan = dataclasses.replace(
                first, setups=(), grants=grants, max_lengths=[2 + shape.depth] * count, draft=shape
            )
            runner.submit(plan).result()


def _plan(capacity: Capacity, num_tokens: int, num_decodes: int, *, with_extras: bool = False) -> StepPlan:
    """So many entries of one token, then prompts as long as they can be. Every page of theirs is page 0."""
    num_left = min(num_tokens, capacity.max_step_tokens)
    lengths: list[int] = []
    while num_left and len(lengths) < capacity.num_rows:
        lengths.append(1 if len(lengths) < num_decodes else min(num_left, capacity.context_length))
        num_left -= lengths[-1]
    setups = [
        RowSetup(row, [0] * length, 0, Sampling(), _extras(length) if with_extras else None, num_prompt_tokens=length)
        for row, length in enumerate(lengths)
    ]
    grants = [
        PageGrant(group, row, 0, [0] * math.ceil(length / capacity.page_size))
        for row, length in enumerate(lengths)
        for group in range(len(capacity.groups))
    ]
    return StepPlan(setups, grants, range(len(lengths)), lengths, lengths)


def _extras(num_tokens: int) -> RowExtras:
    inspection = Inspection(num_top=1, hidden_states=True, prompt_position=max(num_tokens - SLICE_TOKENS, 1))
    return RowExtras(num_tokens, SHAPING, guide=Guide(), inspection=inspection)
