"""A runner with no model, which shows any mistake in the handling of rows and pages.

Each slot of a page holds a hash of its token and of all the slots before it, read through the row's page table, and
the next token is drawn from the last of those. So a page that is stale, freed early or shared wrongly changes the
output, as it would with a real model. Like a GPU, it runs a step only some time after its submission.
"""

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from splitserve.cache.groups import CacheGroup, FullAttention, SlidingWindow
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import PromptRecords
from splitserve.protocol.requests import Sampling
from splitserve.scheduler.step import Capacity, StepResult
from splitserve.transfer.memory import Landing

VOCAB_SIZE = 50
POISON = [13] * 13
SLOT_TYPE = np.dtype(np.int64)


def fake_capacity(
    num_pages=(64,), page_size=4, num_rows=8, max_step_tokens=32, context_length=4096, window=0, rounds=(), num_stages=1
):
    """With a `window`, the last group slides."""
    groups = tuple(CacheGroup(FullAttention(1, 1), 1, count, page_size * SLOT_TYPE.itemsize) for count in num_pages)
    if window:
        groups = (*groups[:-1], replace(groups[-1], kind=SlidingWindow(1, 1, window), slides=True))
    return Capacity(num_rows, max_step_tokens, context_length, page_size, groups, rounds=rounds, num_stages=num_stages)


def fake_model(kv_fingerprint="fake"):
    return ModelInfo(
        model_path="fake",
        model_type="fake",
        architectures=[],
        vocab_size=VOCAB_SIZE,
        context_length=4096,
        eos_token_ids=[],
        model_fingerprint="fake",
        kv_fingerprint=kv_fingerprint,
    )


def slot_value(earlier_slots, token_id):
    return hash((*earlier_slots, token_id))


def draw(last_slot, sampling):
    return hash((last_slot, sampling.seed)) % VOCAB_SIZE


def record_after(slot):
    """As long as the record of a plain `Inspection`."""
    return (slot % 2**32).to_bytes(4)


def reference_records(token_ids, first_position):
    return b"".join(map(record_after, reference_slots(token_ids)[first_position - 1 : -1]))


def reference_slots(token_ids):
    slots = []
    for token_id in token_ids:
        slots.append(slot_value(slots, token_id))
    return slots


def reference_output(prompt_ids, max_new_tokens, sampling=None, stop_token_ids=()):
    """The answer with no batch, no pages and no cache."""
    slots, output_ids = reference_slots(prompt_ids), []
    while len(output_ids) < max_new_tokens and not (output_ids and output_ids[-1] in stop_token_ids):
        output_ids.append(draw(slots[-1], sampling or Sampling()))
        slots.append(slot_value(slots, output_ids[-1]))
    return output_ids


@dataclass
class Row:
    token_ids: list
    num_computed_tokens: int
    sampling: Sampling
    extras: object
    page_tables: list


@dataclass
class FakeStep:
    runner: "FakeRunner"
    plan: object
    outcome: StepResult | None = field(default=None)

    def result(self):
        while self.outcome is None:
            self.runner.run_next()
        return self.outcome


class FakeWindow:
    gpu_id = None

    def __init__(self, pools, buffer):
        self._pools, self.buffer = pools, buffer
        self.address, self.num_bytes = buffer.ctypes.data, buffer.nbytes

    def stage(self, group, page_ids, offset):
        batch = self._batch(group, page_ids, offset)
        batch[:] = self._pools[group][list(page_ids)]
        return int(batch.sum())

    def unstage(self, group, page_ids, offset):
        self._pools[group][list(page_ids)] = batch = self._batch(group, page_ids, offset)
        return int(batch.sum())

    def _batch(self, group, page_ids, offset):
        shape = (len(page_ids), self._pools[group].shape[1])
        return np.ndarray(shape, SLOT_TYPE, self.buffer, offset)


class FakeHostPages:
    def __init__(self, pools, num_pages):
        self.num_pages, self._pools = num_pages, pools
        self._pages = [np.zeros((num_pages, pool.shape[1]), SLOT_TYPE) for pool in pools]

    def save(self, page_tables, host_page_ids):
        for pool, pages, table in zip(self._pools, self._pages, page_tables, strict=True):
            pages[host_page_ids] = pool[list(table)]

    def load(self, page_tables, host_page_ids):
        for pool, pages, table in zip(self._pools, self._pages, page_tables, strict=True):
            pool[list(table)] = pages[host_page_ids]

    def view(self, first_page, num_pages):
        return [pages[first_page : first_page + num_pages].reshape(-1).view(np.uint8).data for pages in self._pages]


class FakeRunner:
    """Also the `PageMemory` of its pool."""

    is_on_gpu = False

    def __init__(self, capacity):
        self.capacity = capacity
        self.pools = [np.zeros((group.num_pages, capacity.page_size), SLOT_TYPE) for group in capacity.groups]
        self.queued = deque()
        self._rows = {}
        self.count_accepted = lambda row, depth: hash((*row.token_ids, depth)) % (depth + 1)

    def submit(self, plan):
        assert len(set(plan.rows)) == len(plan.rows) > 0
        assert all(0 <= row < self.capacity.num_rows for row in plan.rows)
        assert min(plan.num_new_tokens) > 0
        assert sum(plan.num_new_tokens) <= self.capacity.max_step_tokens
        self.queued.append(FakeStep(self, plan))
        return self.queued[-1]

    def run_next(self):
        step = self.queued.popleft()
        plan = step.plan
        for row, token_ids, num_computed_tokens, sampling, extras, *_ in plan.setups:
            assert num_computed_tokens < len(token_ids)
            self._rows[row] = Row(list(token_ids), num_computed_tokens, sampling, extras, [[] for _ in self.pools])
        for group, row, first_index, page_ids in plan.grants:
            page_table = self._rows[row].page_tables[group]
            assert first_index <= len(page_table)
            page_table[first_index : first_index + len(page_ids)] = page_ids
        # Backwards, because no entry may count on what an earlier one of the same step writes.
        entries = list(zip(plan.rows, plan.num_new_tokens, plan.max_lengths, strict=True))[::-1]
        if plan.draft:
            step.outcome = self._run_round(plan)
            return
        step.outcome = StepResult([self._advance(self._rows[row], *sizes) for row, *sizes in entries][::-1])
        for entry, (row, num_new_tokens) in enumerate(zip(plan.rows, plan.num_new_tokens, strict=True)):
            if self._rows[row].extras and self._rows[row].extras.inspection:
                self._inspect(self._rows[row], num_new_tokens, entry, step.outcome)

    def read_pages(self, group, page_ids):
        return [self.pools[group][page_id].view(np.uint8).data for page_id in page_ids]

    def land_pages(self, group, page_ids):
        return Landing(self.read_pages(group, page_ids), lambda: None)

    def open_window(self, num_bytes):
        return FakeWindow(self.pools, np.zeros(num_bytes, np.uint8))

    def open_host_pages(self, num_pages):
        return FakeHostPages(self.pools, num_pages)

    def read_slots(self, page_tables, num_tokens, position=None):
        """What every group holds for the first tokens. They must agree, a sliding one on what `position` sees."""
        slots, *others = (
            pool[list(table)].reshape(-1)[:num_tokens].tolist()
            for pool, table in zip(self.pools, page_tables, strict=True)
        )
        assert len(slots) == num_tokens
        for group, other in zip(self.capacity.groups[1:], others, strict=True):
            first = max((position or num_tokens) + 1 - group.kind.window, 0) if group.slides else 0
            assert other[first:] == slots[first:]
        return slots

    def write_slot(self, page_tables, position, value):
        index, offset = divmod(position, self.capacity.page_size)
        for pool, table in zip(self.pools, page_tables, strict=True):
            pool[table[index], offset] = value

    def _run_round(self, plan):
        """Every slot that a round may write is spoilt, unless its draft is accepted."""
        assert set(plan.num_new_tokens) == {1}
        assert len(plan.rows) * plan.draft.num_nodes <= self.capacity.max_step_tokens
        outcome = StepResult([[] for _ in plan.rows])
        for entry, (row, max_length) in enumerate(zip(map(self._rows.get, plan.rows), plan.max_lengths, strict=True)):
            assert len(row.token_ids) == row.num_computed_tokens + 1
            for offset in range(plan.draft.num_slots):
                self.write_slot(row.page_tables, row.num_computed_tokens + offset, -1)
            for _ in range(1 + self.count_accepted(row, plan.draft.depth)):
                outcome.token_ids[entry] += self._advance(row, 1, max_length)
                if row.extras and row.extras.inspection:
                    last_slot = self.read_slots(row.page_tables, row.num_computed_tokens)[-1]
                    outcome.records[entry] = outcome.records.get(entry, b"") + record_after(last_slot)
        return outcome

    def _inspect(self, row, num_new_tokens, entry, outcome):
        slots = self.read_slots(row.page_tables, row.num_computed_tokens)
        if outcome.token_ids[entry] != [VOCAB_SIZE]:
            outcome.records[entry] = record_after(slots[-1])
        if first := row.extras.inspection.prompt_position:
            start, end = max(first, len(slots) - num_new_tokens + 1), min(len(slots) + 1, row.extras.num_prompt_tokens)
            if start < end:
                outcome.prompt_records[entry] = PromptRecords(
                    start, b"".join(map(record_after, slots[start - 1 : end - 1]))
                )

    def _advance(self, row, num_new_tokens, max_length):
        slots = self.read_slots(row.page_tables, row.num_computed_tokens)
        row.num_computed_tokens += num_new_tokens
        assert row.num_computed_tokens <= max_length
        for position in range(len(slots), row.num_computed_tokens):
            slots.append(slot_value(slots, row.token_ids[position]))
            self.write_slot(row.page_tables, position, slots[-1])
        if row.num_computed_tokens < len(row.token_ids):
            return [VOCAB_SIZE]  # no token, so that its use shows
        row.token_ids.append(draw(slots[-1], row.sampling))
        assert len(row.token_ids) <= self.capacity.context_length
        return row.token_ids[-1:]
