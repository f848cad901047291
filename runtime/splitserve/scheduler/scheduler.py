"""Takes requests in, plans steps and commits their results.

A new request is parked while it waits for its guide, then for storage, then for its peer. Most need none of them, and
line up at once. The planner seats it from there, and the roster has it until its last output.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from splitserve.cache.kv import KvCache
from splitserve.cache.sliding import cache_for
from splitserve.options import SchedulerOptions
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import Finish, Output, Submit
from splitserve.scheduler.adapters import AdapterSlots
from splitserve.scheduler.batch import Batch
from splitserve.scheduler.counters import Counters
from splitserve.scheduler.guides import Guides, Prepared, Refusal
from splitserve.scheduler.handoffs import Handoffs
from splitserve.scheduler.pictures import PictureBudget
from splitserve.scheduler.planner import Planner
from splitserve.scheduler.policies import policy_named
from splitserve.scheduler.request import Request, RequestKey
from splitserve.scheduler.roster import Roster
from splitserve.scheduler.seats import Seats
from splitserve.scheduler.speculation import Drafting, Speculation
from splitserve.scheduler.step import Capacity, StepPlan, StepResult
from splitserve.scheduler.tiers import Restored, TierEvent, Tiers
from splitserve.scheduler.transfers import TransferEvent, Transfers
from splitserve.scheduler.validation import InvalidRequestError, RequestLimits, checked_request
from splitserve.scheduler.waiting import WaitingQueue

logger = logging.getLogger(__name__)

NAN_MESSAGE = "the model's logits for this request hold NaN; if it runs in float16, try another --dtype"


class Scheduler:
    """Each plan must be submitted before the next call, and results must be committed in the order of their plans."""

    def __init__(
        self,
        capacity: Capacity,
        model: ModelInfo,
        options: SchedulerOptions,
        transfers: Transfers,
        guides: Guides,
        make_tiers: Callable[[KvCache], Tiers] = lambda cache: Tiers(),
    ) -> None:
        sizes = capacity.groups, capacity.page_size, capacity.max_step_tokens
        self.cache = cache_for(*sizes, reuse_prefixes=capacity.skips_prefixes and not options.disable_radix_cache)
        self.tiers = make_tiers(self.cache)
        pool_tokens = self.cache.num_pages * capacity.page_size
        self.limits = RequestLimits.of(model, capacity, pool_tokens)
        self.waiting = WaitingQueue(options.max_queued_requests, policy_named(options.schedule_policy, self.cache))
        self.counters = Counters()
        self.adapters = AdapterSlots(capacity.num_adapter_slots)
        self.pauses: set[str] = set()  # the reasons why it plans no step
        self._capacity = capacity
        self._transfers = transfers
        self._guides = guides
        self._seats = Seats(capacity.num_rows, self.cache, self.adapters)
        self._pictures = PictureBudget(capacity.vision, capacity.max_step_tokens)
        self._planner = Planner(
            self.cache, self._seats, self.waiting, transfers, self.tiers, self.counters, self._pictures
        )
        self._speculation = Drafting(capacity, self._seats, self.counters) if capacity.rounds else Speculation()
        self._roster = Roster(self._planner, guides, transfers, self.tiers)
        self.handoffs = Handoffs(
            transfers, self._roster, self.waiting, self._planner, self._seats, self.counters, self.limits
        )
        self._in_flight: deque[Batch] = deque()

    @property
    def is_paused(self) -> bool:
        return bool(self.pauses)

    @property
    def num_requests(self) -> int:
        return len(self._roster.requests)

    @property
    def requests(self) -> Collection[Request]:
        return self._roster.requests.values()

    @property
    def max_running(self) -> int:
        return self._seats.max_taken

    @property
    def has_seated(self) -> bool:
        """Whether any request, finished or not, still holds a row and pages."""
        return self._seats.num_taken > 0

    @property
    def is_idle(self) -> bool:
        return not (self._roster.requests or self._in_flight or self._seats.expects_returns)

    def add(self, frontend: bytes, submit: Submit) -> None:
        try:
            request = checked_request(frontend, submit, self.limits)
        except InvalidRequestError as error:
            self._roster.refuse(frontend, submit, 400, str(error))
            return
        request.adapter = self.adapters.offered.get(submit.request.adapter)
        if request.key in self._roster.requests:
            message = f"rid: attempt {submit.attempt} of {submit.rid!r} is already running"
            self._roster.refuse(frontend, submit, 400, message)
        elif submit.request.adapter and request.adapter is None:
            self._roster.refuse(frontend, submit, 503, "this engine does not hold the request's adapter")
        elif not self.waiting.has_room_for(request):
            message = f"the queue is full with {len(self.waiting)} requests; try again later"
            self._roster.refuse(frontend, submit, 503, message, is_busy=True)
        else:
            self._enqueue(request)

    def abort(self, key: RequestKey) -> None:
        if request := self._roster.requests.get(key):
            self._roster.end(request, Finish(reason="abort"))

    def fail_frontend(self, frontend: bytes, message: str) -> None:
        """End all of a frontend's requests with an error that lets it resume them."""
        for request in [request for request in self.requests if request.frontend == frontend]:
            self._roster.fail(request, 503, message)

    def retract(self, is_meant: Callable[[Request], bool]) -> None:
        """Send seated requests back to the queue. Of one that has a transfer, this call only cancels that."""
        for request in self.requests:
            if request.seat is not None and request.transfer is not None and is_meant(request):
                self._transfers.cancel(request, "the engine was paused, or is changing its weights")
        self._planner.preempt(lambda request: request.transfer is None and is_meant(request))

    def limit_running(self, num_requests: int) -> None:
        """Requests that are above the limit already run on."""
        self._seats.max_taken = num_requests

    def on_guides(self, events: Iterable[Prepared]) -> None:
        for event in events:
            request, outcome = event.request, event.outcome
            if request.is_finished:
                continue
            if isinstance(outcome, Refusal):
                self._roster.fail(request, outcome.status_code, outcome.message)
            else:
                request.guide = outcome
                self._prefetch(request)

    def on_tiers(self, events: Iterable[TierEvent]) -> None:
        for event in events:
            if isinstance(event, Restored):
                self._on_restored(event)
            elif not event.request.is_finished:
                self.handoffs.look_up(event.request)

    def on_transfers(self, events: Iterable[TransferEvent]) -> None:
        for event in events:
            self.handoffs.on_event(event)

    def plan_step(self) -> StepPlan | None:
        """None means that nothing can be computed before the next commit, transfer event or request."""
        num_retired = self._seats.num_retired_steps
        batch = Batch(num_retired + len(self._in_flight) + 1, self._capacity)
        if not self.pauses:
            self._planner.fill(batch)
            self._speculation.deepen(batch)
        if batch.requests:
            self._in_flight.append(batch)
        self.tiers.on_steps(num_retired + len(self._in_flight), num_retired)
        return batch.to_plan() if batch.requests else None

    def commit(self, result: StepResult) -> None:
        batch = self._in_flight.popleft()
        self._speculation.settle(batch, result.token_ids, self._in_flight)
        self._seats.retire_step(batch.unsteady)
        self._commit_extras(batch, result)
        num_generated_tokens, emit = 0, self._roster.emit
        for request, length, token_ids in self.handoffs.share_step(batch, result):
            if request.is_finished:
                continue  # it ended after this step was planned
            if length >= len(request.token_ids):
                num_generated_tokens += len(token_ids)
                if (output := request.append(token_ids)) is not None:
                    emit(request, output)
        self.counters.num_generated_tokens += num_generated_tokens
        self.counters.num_steps += 1
        self.counters.num_graph_steps += result.used_graph
        self.counters.num_computed_tokens += self._capacity.max_step_tokens - batch.num_free_tokens

    def take_outputs(self) -> dict[bytes, list[Output]]:
        """What there is to tell each frontend since the last call."""
        return self._roster.take_outputs()

    def flush(self, kv_fingerprint: str | None = None) -> None:
        """Forget all cached KV but what is in storage. A fingerprint is that of new weights."""
        if self.is_idle:
            self.check_idle()
        self.cache.flush()
        self._pictures.flush()
        self.tiers.flush(kv_fingerprint)

    def check_idle(self) -> None:
        """Raises `PoolCorruptedError` if an idle scheduler has lost track of a row or a page."""
        self._seats.check_idle()

    def _enqueue(self, request: Request) -> None:
        self._roster.add(request)
        self.waiting.park(request)
        if request.awaits_guide:
            self._guides.prepare(request)
        else:
            self._prefetch(request)

    def _prefetch(self, request: Request) -> None:
        if request.is_receiver or not self.tiers.prefetch(request):
            self.handoffs.look_up(request)

    def _commit_extras(self, batch: Batch, result: StepResult) -> None:
        """All that goes before the step's tokens."""
        for entry, message in result.failures.items():
            if not (request := batch.requests[entry]).is_finished:
                self._roster.fail(request, 400, message)
        for entry in result.nan_entries:
            if not (request := batch.requests[entry]).is_finished:
                request.log(logger, logging.WARNING, "has NaN in its logits")
                self._roster.fail(request, 500, NAN_MESSAGE, is_final=True)
        for entry, prompt_records in result.prompt_records.items():
            if not (request := batch.requests[entry]).is_finished:
                self._roster.emit(request, request.report_prompt(prompt_records))
        for entry, vector in result.vectors.items():
            batch.requests[entry].vector = vector
        for entry, records in result.records.items():
            batch.requests[entry].add_records(records)

    def _on_restored(self, event: Restored) -> None:
        request = event.request
        request.is_restoring = False
        request.stopwatch.lap("restore")
        if request.is_finished:
            self._seats.reclaim(request)
            return
        num_new = min(event.num_tokens, max(request.num_prompt_tokens - request.num_scheduled_tokens, 0))
        request.num_scheduled_tokens += event.num_tokens
        if request.cached_tokens and not request.num_preemptions:
            from_storage = min(event.num_from_storage, num_new)
            request.cached_tokens = replace(request.cached_tokens, host=num_new - from_storage, storage=from_storage)
            self.counters.num_cached_tokens += num_new
        self._planner.resume_loaded(request)
