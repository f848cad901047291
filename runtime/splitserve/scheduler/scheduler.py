"""The life of each request in an engine, from its arrival to its last output."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from splitserve.cache.kv import KvCache
from splitserve.cache.sliding import cache_for
from splitserve.options import SchedulerOptions
from splitserve.protocol.messages import Finish, ModelInfo, Output, Submit
from splitserve.scheduler.adapters import AdapterSlots
from splitserve.scheduler.batch import Batch
from splitserve.scheduler.counters import Counters
from splitserve.scheduler.guides import Guides, Prepared, Refusal
from splitserve.scheduler.pictures import PictureBudget
from splitserve.scheduler.planner import Planner
from splitserve.scheduler.policies import policy_named
from splitserve.scheduler.request import Direction, Request, RequestKey
from splitserve.scheduler.seats import Seats
from splitserve.scheduler.speculation import Drafting, Speculation
from splitserve.scheduler.step import Capacity, StepPlan, StepResult
from splitserve.scheduler.tiers import Restored, TierEvent, Tiers
from splitserve.scheduler.transfers import Ended, Lease, TransferEvent, Transfers
from splitserve.scheduler.validation import InvalidRequestError, RequestLimits, check_later_output, checked_request
from splitserve.scheduler.waiting import WaitingQueue

logger = logging.getLogger(__name__)

NAN_MESSAGE = "the model's logits for this request hold NaN; if it runs in float16, try another --dtype"


def _log(level: int, request: Request, news: str, *values: object) -> None:
    logger.log(level, f"Request %r {news}", request.client_rid, *values, extra={"rid": request.client_rid})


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
        self._requests: dict[RequestKey, Request] = {}
        self._in_flight: deque[Batch] = deque()
        self._outputs: defaultdict[bytes, list[Output]] = defaultdict(list)

    @property
    def is_paused(self) -> bool:
        return bool(self.pauses)

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def requests(self) -> Collection[Request]:
        return self._requests.values()

    @property
    def max_running(self) -> int:
        return self._seats.max_taken

    @property
    def has_seated(self) -> bool:
        """Whether any request, finished or not, still holds a row and pages."""
        return self._seats.num_taken > 0

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._in_flight or self._seats.expects_returns)

    def add(self, frontend: bytes, submit: Submit) -> None:
        try:
            request = checked_request(frontend, submit, self.limits)
        except InvalidRequestError as error:
            self._refuse(frontend, submit, 400, str(error))
            return
        request.adapter = self.adapters.offered.get(submit.request.adapter)
        if request.key in self._requests:
            self._refuse(frontend, submit, 400, f"rid: attempt {submit.attempt} of {submit.rid!r} is already running")
        elif submit.request.adapter and request.adapter is None:
            self._refuse(frontend, submit, 503, "this engine does not hold the request's adapter")
        elif not self.waiting.has_room_for(request):
            message = f"the queue is full with {len(self.waiting)} requests; try again later"
            self._refuse(frontend, submit, 503, message, is_busy=True)
        else:
            self._enqueue(request)

    def abort(self, key: RequestKey) -> None:
        if request := self._requests.get(key):
            self._end(request, Finish(reason="abort"))

    def fail_frontend(self, frontend: bytes, message: str) -> None:
        """End all of a frontend's requests with an error that lets it resume them."""
        for request in [request for request in self._requests.values() if request.frontend == frontend]:
            self._end(request, Finish(reason="error", status_code=503, message=message))

    def cancel_load(self, key: RequestKey, reason: str) -> None:
        request = self._requests.get(key)
        if request and request.transfer is Direction.LOAD:
            self._transfers.cancel(request, reason)
        elif request and request.awaits_guide and request.handoff and request.handoff.side == "receive":
            request.handoff = None  # its transfer has not begun

    def offer_pages(self, key: RequestKey, room: int, num_tokens: int) -> None:
        """Copy a request's KV to the engine that may take it over. Whatever comes of that, the request runs on."""
        request = self._requests.get(key)
        if request and request.transfer is Direction.COPY:
            self._transfers.cancel(request, "it is offered to another engine")
            request.next_offer = room, num_tokens
        elif request and request.transfer is None and self._planner.has_kv(request, num_tokens):
            request.transfer = Direction.COPY
            self._transfers.offer(request, room, num_tokens)
        else:
            self._transfers.decline(room)

    def take_over(self, key: RequestKey, output_ids: list[int]) -> None:
        """Let a held request go on, after the tokens that its last engine has produced meanwhile."""
        request = self._requests.get(key)
        if request is None or not request.is_held:
            return
        try:
            check_later_output(request, output_ids, self.limits)
        except InvalidRequestError as error:
            self._end(request, Finish(reason="error", status_code=400, message=str(error)))
            return
        request.is_held = False
        request.token_ids.extend(output_ids)
        if request.awaits_guide or request.transfer is not None:
            self.cancel_load(key, "the request could wait no longer")
        else:
            self._run_after_load(request)

    def retract(self, is_meant: Callable[[Request], bool]) -> None:
        """Send seated requests back to the queue. Of one that has a transfer, this call only cancels that."""
        for request in self._requests.values():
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
                self._end(request, Finish(reason="error", status_code=outcome.status_code, message=outcome.message))
            else:
                request.guide = outcome
                self._prefetch(request)

    def on_tiers(self, events: Iterable[TierEvent]) -> None:
        for event in events:
            if isinstance(event, Restored):
                self._on_restored(event)
            elif not event.request.is_finished:
                self._look_up(event.request)

    def on_transfers(self, events: Iterable[TransferEvent]) -> None:
        for event in events:
            if isinstance(event, Ended):
                self._on_transfer_ended(event)
            elif not event.request.is_finished and event.request.transfer is not Direction.COPY:
                self.waiting.line_up(event.request)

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
        records = self._commit_extras(batch, result)
        num_generated_tokens = 0
        for request, length, token_ids in zip(batch.requests, batch.lengths, result.token_ids, strict=True):
            if request.is_finished:
                continue  # it ended after this step was planned
            if request.transfer is not None:
                self._store(request, length, token_ids, records.get(request, b""))
                if request.transfer is Direction.STORE:
                    continue
            if length >= len(request.token_ids):
                num_generated_tokens += len(token_ids)
                if (output := request.append(token_ids)) is not None:
                    self._emit(request, output)
        self.counters.num_generated_tokens += num_generated_tokens
        self.counters.num_steps += 1
        self.counters.num_graph_steps += result.used_graph
        self.counters.num_computed_tokens += self._capacity.max_step_tokens - batch.num_free_tokens

    def take_outputs(self) -> dict[bytes, list[Output]]:
        """What there is to tell each frontend since the last call."""
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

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

    def _refuse(
        self, frontend: bytes, submit: Submit, status_code: int, message: str, *, is_busy: bool = False
    ) -> None:
        finish = Finish(reason="error", status_code=status_code, message=message, is_busy=is_busy)
        self._outputs[frontend].append(Output(submit.rid, submit.attempt, len(submit.request.output_ids), [], finish))

    def _enqueue(self, request: Request) -> None:
        _log(logging.DEBUG, request, "has come, with %d tokens", len(request.token_ids))
        self._requests[request.key] = request
        self.waiting.park(request)
        if request.awaits_guide:
            self._guides.prepare(request)
        else:
            self._prefetch(request)

    def _prefetch(self, request: Request) -> None:
        is_receiver = request.handoff is not None and request.handoff.side == "receive"
        if is_receiver or not self.tiers.prefetch(request):
            self._look_up(request)

    def _look_up(self, request: Request) -> None:
        request.transfer = self._transfers.look_up(request)
        if request.transfer is None:
            self.waiting.line_up(request)
        elif request.transfer is Direction.STORE:
            request.max_computed_tokens = len(request.token_ids)

    def _commit_extras(self, batch: Batch, result: StepResult) -> dict[Request, bytes]:
        """All that goes before the step's tokens. Returns the records of those."""
        for entry, message in result.failures.items():
            if not (request := batch.requests[entry]).is_finished:
                self._end(request, Finish(reason="error", status_code=400, message=message))
        for entry in result.nan_entries:
            if not (request := batch.requests[entry]).is_finished:
                _log(logging.WARNING, request, "has NaN in its logits")
                self._end(request, Finish(reason="error", status_code=500, message=NAN_MESSAGE, is_final=True))
        for entry, prompt_records in result.prompt_records.items():
            if not (request := batch.requests[entry]).is_finished:
                self._emit(request, request.report_prompt(prompt_records))
        for entry, vector in result.vectors.items():
            batch.requests[entry].vector = vector
        records = {batch.requests[entry]: data for entry, data in result.records.items()}
        for request, data in records.items():
            request.add_records(data)
        return records

    def _end(self, request: Request, finish: Finish) -> None:
        self._emit(request, request.report(replace(finish, num_preemptions=request.num_preemptions)))

    def _emit(self, request: Request, output: Output) -> None:
        output.drafts, request.unreported_drafts = request.unreported_drafts, None
        self._outputs[request.frontend].append(output)
        if output.finish is not None:
            _log(logging.DEBUG, request, "has ended: %s", output.finish.reason)
            self._forget(request)

    def _forget(self, request: Request) -> None:
        request.is_finished = True
        del self._requests[request.key]
        if request.awaits_guide:
            self._guides.cancel(request)
        if request.transfer is not None:
            self._transfers.cancel(request, "the request was aborted")
        self.tiers.forget(request)
        self._planner.remove(request)

    def _store(self, request: Request, length: int, token_ids: Sequence[int], record: bytes) -> None:
        assert request.seat is not None
        is_complete = length == len(request.token_ids) and request.transfer is Direction.STORE
        lease = Lease(request.seat.allocation.page_tables, length, token_ids[0] if is_complete else None, record)
        self._transfers.store(request, lease)
        if is_complete:
            request.stopwatch.lap("prefill")
            self._planner.remove(request)

    def _on_transfer_ended(self, event: Ended) -> None:
        request = event.request
        direction, request.transfer = request.transfer, None
        if request.is_finished or direction is Direction.COPY:
            self._seats.reclaim(request)
            if offer := request.next_offer:
                request.next_offer = None
                self.offer_pages(request.key, *offer)
        elif direction is Direction.LOAD:
            self._on_load_ended(event)
        elif event.error is None:
            request.stopwatch.lap("send")
            self._end(request, Finish(reason="handed_off"))
        else:
            _log(logging.WARNING, request, "was not handed off: %s", event.error)
            self.counters.num_failed_stores += 1
            self._end(request, Finish(reason="error", status_code=503, message=f"the handoff failed: {event.error}"))

    def _on_load_ended(self, event: Ended) -> None:
        """A failed load is a cache miss: whatever did not arrive is computed here."""
        request = event.request
        request.stopwatch.lap("receive")
        if event.error is not None:
            _log(logging.WARNING, request, "prefills here, as its %s failed: %s", event.source, event.error)
            self.counters.num_failed_loads += 1
        if request.seat is not None:
            self._count_loaded(request, event)
        if request.is_held:
            self.waiting.hold_back(request)
            self._emit(request, request.report_nothing())
            return
        self._run_after_load(request)
        request.add_records(event.record)
        if event.next_token_id is not None and (output := request.append([event.next_token_id])):
            self.counters.num_generated_tokens += len(output.token_ids)
            self._emit(request, output)

    def _count_loaded(self, request: Request, event: Ended) -> None:
        # With no sample to go on from, the last token has to be computed again for its logits.
        num_tokens = min(event.num_tokens, len(request.token_ids) - (event.next_token_id is None))
        if self._seats.can_compute(request, num_tokens):
            request.num_scheduled_tokens = max(request.num_scheduled_tokens, num_tokens)
        assert request.cached_tokens is not None
        num_loaded = min(request.num_scheduled_tokens, request.num_prompt_tokens) - request.cached_tokens.device
        request.cached_tokens = replace(request.cached_tokens, **{event.source: num_loaded})
        self.counters.num_cached_tokens += num_loaded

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

    def _run_after_load(self, request: Request) -> None:
        if request.seat is None:
            self.waiting.line_up(request)
        else:
            self._planner.resume_loaded(request)
