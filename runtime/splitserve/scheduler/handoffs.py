"""What becomes of a request whose KV comes from a peer, or goes to one.

In a prompt's handoff the sender *stores* and ends, and the receiver *loads* and answers. In a move the sender *copies*
and runs on, and the receiver loads and is then *held* until it is taken over.
"""

import logging
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from splitserve.protocol.messages import Finish
from splitserve.scheduler.batch import Batch
from splitserve.scheduler.counters import Counters
from splitserve.scheduler.planner import Planner
from splitserve.scheduler.request import Direction, Request, RequestKey
from splitserve.scheduler.roster import Roster
from splitserve.scheduler.seats import Seats
from splitserve.scheduler.step import StepResult
from splitserve.scheduler.transfers import Ended, Lease, TransferEvent, Transfers
from splitserve.scheduler.validation import InvalidRequestError, RequestLimits, check_later_output
from splitserve.scheduler.waiting import WaitingQueue

logger = logging.getLogger(__name__)

Entry = tuple[Request, int, list[int]]  # of a step: a request, its computed tokens after it, and the sampled ones


class Handoffs:
    def __init__(
        self,
        transfers: Transfers,
        roster: Roster,
        waiting: WaitingQueue,
        planner: Planner,
        seats: Seats,
        counters: Counters,
        limits: RequestLimits,
    ) -> None:
        self._transfers = transfers
        self._roster = roster
        self._waiting = waiting
        self._planner = planner
        self._seats = seats
        self._counters = counters
        self._limits = limits
        self._senders: set[Request] = set()  # that store or copy

    def look_up(self, request: Request) -> None:
        """A parked request lines up once its peer is ready, and at once if it has none."""
        request.transfer = self._transfers.look_up(request)
        if request.transfer is None:
            self._waiting.line_up(request)
        elif request.transfer is Direction.STORE:
            request.max_computed_tokens = len(request.token_ids)
            self._senders.add(request)

    def cancel_load(self, key: RequestKey, reason: str) -> None:
        request = self._roster.requests.get(key)
        if request and request.transfer is Direction.LOAD:
            self._transfers.cancel(request, reason)
        elif request and request.awaits_guide and request.is_receiver:
            request.handoff = None  # its transfer has not begun

    def offer_pages(self, key: RequestKey, room: int, num_tokens: int) -> None:
        """Copy a request's KV to the engine that may take it over. Whatever comes of that, the request runs on."""
        request = self._roster.requests.get(key)
        if request and request.transfer is Direction.COPY:
            self._transfers.cancel(request, "it is offered to another engine")
            request.next_offer = room, num_tokens
        elif request and request.transfer is None and self._planner.has_kv(request, num_tokens):
            request.transfer = Direction.COPY
            self._senders.add(request)
            self._transfers.offer(request, room, num_tokens)
        else:
            self._transfers.decline(room)

    def take_over(self, key: RequestKey, output_ids: list[int]) -> None:
        """Let a held request go on, after the tokens that its last engine has produced meanwhile."""
        request = self._roster.requests.get(key)
        if request is None or not request.is_held:
            return
        try:
            check_later_output(request, output_ids, self._limits)
        except InvalidRequestError as error:
            self._roster.fail(request, 400, str(error))
            return
        request.is_held = False
        request.token_ids.extend(output_ids)
        if request.awaits_guide or request.transfer is not None:
            self.cancel_load(key, "the request could wait no longer")
        else:
            self._run_after_load(request)

    def share_step(self, batch: Batch, result: StepResult) -> Iterable[Entry]:
        """Offer a step's KV to the peers that wait for it. Returns the entries that this engine answers."""
        entries = zip(batch.requests, batch.lengths, result.token_ids, strict=True)
        if not self._senders:
            return entries
        answered = []
        for index, entry in enumerate(entries):
            request = entry[0]
            if request.transfer is not None and not request.is_finished:
                self._store(*entry, result.records.get(index, b""))
                if request.transfer is Direction.STORE:
                    continue
            answered.append(entry)
        return answered

    def on_event(self, event: TransferEvent) -> None:
        if isinstance(event, Ended):
            self._on_ended(event)
        elif not event.request.is_finished and event.request.transfer is not Direction.COPY:
            self._waiting.line_up(event.request)

    def _store(self, request: Request, length: int, token_ids: Sequence[int], record: bytes) -> None:
        assert request.seat is not None
        is_complete = length == len(request.token_ids) and request.transfer is Direction.STORE
        lease = Lease(request.seat.allocation.page_tables, length, token_ids[0] if is_complete else None, record)
        self._transfers.store(request, lease)
        if is_complete:
            request.stopwatch.lap("prefill")
            self._planner.remove(request)

    def _on_ended(self, event: Ended) -> None:
        request = event.request
        direction, request.transfer = request.transfer, None
        self._senders.discard(request)
        if request.is_finished or direction is Direction.COPY:
            self._seats.reclaim(request)
            if offer := request.next_offer:
                request.next_offer = None
                self.offer_pages(request.key, *offer)
        elif direction is Direction.LOAD:
            self._on_load_ended(event)
        elif event.error is None:
            request.stopwatch.lap("send")
            self._roster.end(request, Finish(reason="handed_off"))
        else:
            request.log(logger, logging.WARNING, "was not handed off: %s", event.error)
            self._counters.num_failed_stores += 1
            self._roster.fail(request, 503, f"the handoff failed: {event.error}")

    def _on_load_ended(self, event: Ended) -> None:
        """A failed load is a cache miss: whatever did not arrive is computed here."""
        request = event.request
        request.stopwatch.lap("receive")
        if event.error is not None:
            request.log(logger, logging.WARNING, "prefills here, as its %s failed: %s", event.source, event.error)
            self._counters.num_failed_loads += 1
        if request.seat is not None:
            self._count_loaded(request, event)
        if request.is_held:
            self._waiting.hold_back(request)
            self._roster.emit(request, request.report_nothing())
            return
        self._run_after_load(request)
        request.add_records(event.record)
        if event.next_token_id is not None and (output := request.append([event.next_token_id])):
            self._counters.num_generated_tokens += len(output.token_ids)
            self._roster.emit(request, output)

    def _count_loaded(self, request: Request, event: Ended) -> None:
        # With no sample to go on from, the last token has to be computed again for its logits.
        num_tokens = min(event.num_tokens, len(request.token_ids) - (event.next_token_id is None))
        if self._seats.can_compute(request, num_tokens):
            request.num_scheduled_tokens = max(request.num_scheduled_tokens, num_tokens)
        assert request.cached_tokens is not None
        num_loaded = min(request.num_scheduled_tokens, request.num_prompt_tokens) - request.cached_tokens.device
        request.cached_tokens = replace(request.cached_tokens, **{event.source: num_loaded})
        self._counters.num_cached_tokens += num_loaded

    def _run_after_load(self, request: Request) -> None:
        if request.seat is None:
            self._waiting.line_up(request)
        else:
            self._planner.resume_loaded(request)
