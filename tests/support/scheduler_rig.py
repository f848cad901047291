"""The real scheduler and cache between a fake runner and fake transfers, moved one event at a time."""

import dataclasses
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from fake_runner import FakeRunner, draw, fake_capacity, fake_model, record_after, reference_slots
from splitserve.options import SchedulerOptions
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Handoff, Sampling
from splitserve.scheduler.guides import Guide, Prepared
from splitserve.scheduler.request import Direction, RequestKey
from splitserve.scheduler.scheduler import Scheduler
from splitserve.scheduler.transfers import Ended, Ready
from stepped_tiers import SteppedTiers

FRONTEND = b"frontend"
HANDOFFS = {
    "send": Handoff(side="send", room=0),
    "receive": Handoff(side="receive", room=0),
    "move": Handoff(side="receive", room=0, is_move=True),
}


@dataclass
class Answer:
    """What a frontend has heard about one attempt."""

    submit: Submit
    token_ids: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    is_ready_to_take_over: bool = False

    @property
    def finish(self):
        return self.outputs[-1].finish if self.outputs else None

    @property
    def cached_tokens(self):
        return next(output for output in self.outputs if not output.prompt_records).cached_tokens

    @property
    def records(self):
        return b"".join(output.records for output in self.outputs)

    @property
    def prompt_records(self):
        return b"".join(output.prompt_records.data for output in self.outputs if output.prompt_records)

    def hear(self, output):
        assert self.finish is None
        if not (output.token_ids or output.finish or output.prompt_records):
            assert self.submit.handoff.is_move
            assert (self.is_ready_to_take_over, self.outputs) == (False, [])
            self.is_ready_to_take_over = True
            return
        assert output.position == len(self.submit.request.output_ids) + len(self.token_ids)
        assert not (output.cached_tokens or output.prompt_records) or all(each.prompt_records for each in self.outputs)
        if output.prompt_records:
            position = self.submit.request.inspection.prompt_position + len(self.prompt_records) // 4
            assert output.prompt_records.position == position
        self.outputs.append(output)
        self.token_ids += output.token_ids


@dataclass
class FakeTransfer:
    token_ids: list
    side: str
    is_move: bool = False
    is_ready: bool = False
    lease: object = None
    num_moved_tokens: int = 0
    error: str | None = None


class FakeTransfers:
    """A peer that moves one page per `advance`. Cancelled, it still moves one more, as a copy under way would."""

    def __init__(self, runner):
        self.open = {}
        self.declined_rooms = []
        self._runner = runner
        self._events = []

    def look_up(self, request):
        if request.handoff is None:
            return None
        self._begin(request, request.handoff.side, request.handoff.is_move, len(request.token_ids))
        return Direction.STORE if request.handoff.side == "send" else Direction.LOAD

    def offer(self, request, room, num_tokens):
        self._begin(request, "send", True, num_tokens)

    def decline(self, room):
        self.declined_rooms.append(room)

    def load(self, request, lease):
        assert lease.num_tokens % self._runner.capacity.page_size == 0
        if transfer := self.open.get(request):
            transfer.lease, transfer.num_moved_tokens = lease, lease.num_tokens

    def store(self, request, lease):
        if transfer := self.open.get(request):
            transfer.lease = lease

    def cancel(self, request, reason):
        if transfer := self.open.get(request):
            transfer.error = reason

    def poll(self):
        events, self._events = self._events, []
        return events

    def advance(self, request):
        """Returns whether anything happened."""
        transfer = self.open[request]
        has_moved = transfer.lease is not None and self._move_page(request, transfer)
        slots, is_load = reference_slots(transfer.token_ids), transfer.side == "receive"
        record = record_after(slots[-1]) if request.record_bytes and not transfer.is_move else b""
        if transfer.error is not None:
            self._end(request, transfer.error, transfer.num_moved_tokens if is_load else 0)
        elif not transfer.is_ready:
            transfer.is_ready = True
            self._events.append(Ready(request))
        elif has_moved or transfer.num_moved_tokens < len(slots):
            return has_moved
        elif transfer.is_move:
            self._end(request, None, len(slots) if is_load and transfer.lease else 0)
        elif is_load:
            self._end(request, None, len(slots), draw(slots[-1], request.sampling), record)
        else:
            assert (transfer.lease.next_token_id, transfer.lease.record) == (draw(slots[-1], request.sampling), record)
            self._end(request, None)
        return True

    def _begin(self, request, side, is_move, num_tokens):
        num_tokens -= num_tokens % self._runner.capacity.page_size if is_move else 0
        self.open[request] = FakeTransfer(list(request.token_ids[:num_tokens]), side, is_move)

    def _move_page(self, request, transfer):
        slots, lease, start = reference_slots(transfer.token_ids), transfer.lease, transfer.num_moved_tokens
        is_load = transfer.side == "receive"
        end = min(start + self._runner.capacity.page_size, len(slots), len(slots) if is_load else lease.num_tokens)
        if is_load:
            for position in range(start, end):
                self._runner.write_slot(lease.page_tables, position, slots[position])
        else:
            assert self._runner.read_slots(lease.page_tables, end, len(slots) - 1) == slots[:end]
        transfer.num_moved_tokens = end
        return end > start

    def _end(self, request, *outcome):
        del self.open[request]
        self._events.append(Ended(request, "peer", *outcome))


class FakeGuides:
    """Answers at the next turn, with what `outcomes` has for the grammar's source, or else with an empty guide."""

    def __init__(self):
        self.outcomes = {}
        self.open = []

    def prepare(self, request):
        self.open.append(request)

    def cancel(self, request):
        self.open = [other for other in self.open if other is not request]

    def poll(self):
        requests, self.open = self.open, []
        return [Prepared(request, self.outcomes.get(request.shaping.grammar.source, Guide())) for request in requests]


class Rig:
    def __init__(self, *, depth=2, options=None, num_adapter_slots=0, tiers=None, **capacity):
        self.runner = FakeRunner(dataclasses.replace(fake_capacity(**capacity), num_adapter_slots=num_adapter_slots))
        self.transfers = FakeTransfers(self.runner)
        self.guides = FakeGuides()
        options = options or SchedulerOptions()
        self.tiers = tiers or SteppedTiers(num_blocks=0)
        make_tiers = partial(self.tiers.build, self.runner)
        self.scheduler = Scheduler(self.runner.capacity, fake_model(), options, self.transfers, self.guides, make_tiers)
        self.answers = {}
        self.plans = []
        self._depth = depth
        self._in_flight = deque()

    def submit(self, prompt_ids, max_new_tokens, *, side=None, report_interval=1, sampling=None, **fields):
        request = GenerationRequest(
            prompt_ids=list(prompt_ids), sampling=sampling or Sampling(), max_new_tokens=max_new_tokens, **fields
        )
        rid, handoff = str(len(self.answers)), side and HANDOFFS[side]
        submit = Submit(rid=rid, attempt=0, request=request, handoff=handoff, report_interval=report_interval)
        self.answers[rid] = Answer(submit)
        self.scheduler.add(FRONTEND, submit)
        self._collect()
        return self.answers[rid]

    def abort(self, answer):
        self.scheduler.abort(RequestKey(FRONTEND, answer.submit.rid, 0))
        self._collect()

    def offer_pages(self, answer):
        """All that the frontend knows of."""
        request = answer.submit.request
        num_tokens = len(request.prompt_ids + request.output_ids + answer.token_ids)
        self.scheduler.handoffs.offer_pages(RequestKey(FRONTEND, answer.submit.rid, 0), 0, num_tokens)
        self._collect()

    def take_over(self, answer, output_ids):
        answer.submit.request.output_ids.extend(output_ids)
        self.scheduler.handoffs.take_over(RequestKey(FRONTEND, answer.submit.rid, 0), output_ids)
        self._collect()

    def turn(self):
        """As the engine's loop does it. Returns whether there was a step to wait for."""
        self.scheduler.on_guides(self.guides.poll())
        self.scheduler.on_tiers(self.scheduler.tiers.poll())
        self.scheduler.on_transfers(self.transfers.poll())
        if plan := self.scheduler.plan_step():
            self.plans.append(plan)
            assert self.runner.capacity.num_stages == 1 or self._knows_every_token(plan)
            self._in_flight.append(self.runner.submit(plan))
        has_step = bool(self._in_flight)
        if has_step and (not plan or len(self._in_flight) == self._depth):
            self.scheduler.commit(self._in_flight.popleft().result())
        self._collect()
        if self.scheduler.is_idle:
            self.scheduler.check_idle()
        return has_step

    def _knows_every_token(self, plan):
        """Whether the host has seen all tokens that the plan computes, as the first of several stages needs."""
        seated = {request.seat.row: request for request in self.scheduler.requests if request.seat}
        depth = plan.draft.depth if plan.draft else 0
        return all(
            end - depth <= len(seated[row].token_ids) for row, end in zip(plan.rows, plan.max_lengths, strict=True)
        )

    def run(self, max_turns=10_000):
        """Until the engine would wait for good, by which time it must be idle."""
        for _ in range(max_turns):
            moved = [self.transfers.advance(request) for request in list(self.transfers.open)]
            moved.append(self.tiers.run_job())
            if not self.turn() and not any(moved) and not self._nudge_transfers() and not self.tiers.has_work:
                assert self.scheduler.is_idle
                return
        raise AssertionError("the scheduler goes round in circles")

    def _nudge_transfers(self):
        return any(self.transfers.advance(request) for request in list(self.transfers.open))

    def _collect(self):
        for output in self.scheduler.take_outputs().get(FRONTEND, []):
            self.answers[output.rid].hear(output)
