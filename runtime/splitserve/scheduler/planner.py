"""Spends a step's token budget: on running requests first, then on waiting ones in their order.

There are no prefill and decode modes. A step moves some requests' scheduled tokens toward their known ones.
"""

import time
from collections.abc import Callable, Iterable
from itertools import chain

from splitserve.cache.kv import KvCache
from splitserve.protocol.messages import CachedTokens
from splitserve.scheduler.batch import Batch
from splitserve.scheduler.counters import Counters
from splitserve.scheduler.pictures import PictureBudget
from splitserve.scheduler.request import Direction, Request
from splitserve.scheduler.seats import Seats
from splitserve.scheduler.stages import shifts_of
from splitserve.scheduler.tiers import Tiers
from splitserve.scheduler.transfers import Lease, Transfers
from splitserve.scheduler.waiting import WaitingQueue

MAX_CANDIDATES = 256  # waiting requests that one step looks at


class Planner:
    def __init__(
        self,
        cache: KvCache,
        seats: Seats,
        waiting: WaitingQueue,
        transfers: Transfers,
        tiers: Tiers,
        counters: Counters,
        pictures: PictureBudget,
    ) -> None:
        self._cache = cache
        self._seats = seats
        self._waiting = waiting
        self._transfers = transfers
        self._tiers = tiers
        self._counters = counters
        self._pictures = pictures
        self._running: dict[Request, None] = {}  # oldest first
        self._loading: dict[Request, None] = {}  # seated, and waiting for their KV or to be taken over

    def fill(self, batch: Batch) -> None:
        for shift in shifts_of(self._running, batch.num_stages):
            starved = self._add_running(batch, shift)
            # Pages that are about to come back may be enough, so wait for those before preempting anyone else.
            while starved and not self._seats.expects_returns:
                self._preempt_youngest()
                starved = self._add_each(batch, [request for request in starved if request in self._running])
            if batch.requests:
                break
        if not starved:
            self._admit_waiting(batch)
        # Only now, so that no entry reads KV that another entry of the same step writes.
        for request in batch.prefilling:
            self._seats.publish(request)

    def has_kv(self, request: Request, num_tokens: int) -> bool:
        """Whether a request has KV for that many tokens, or is computing it."""
        last_position = num_tokens - num_tokens % self._cache.page_size - 1  # of its full pages
        is_known = 0 < num_tokens <= len(request.token_ids)
        return request in self._running and is_known and self._seats.can_compute(request, last_position)

    def resume_loaded(self, request: Request) -> None:
        del self._loading[request]
        self._running[request] = None
        self._seats.publish(request)
        can_go_on = self._seats.can_compute(request, request.num_scheduled_tokens)
        if not (can_go_on and self._seats.ensure_known_tokens(request)):
            self._preempt(request)

    def remove(self, request: Request) -> None:
        """Plan no more steps for a request, wherever it is."""
        self._waiting.discard(request)
        self._running.pop(request, None)
        self._loading.pop(request, None)
        self._seats.give_up(request)

    def preempt(self, is_meant: Callable[[Request], bool]) -> None:
        for request in [request for request in reversed(self._running) if is_meant(request)]:
            self._preempt(request)

    def _add_running(self, batch: Batch, shift: Iterable[Request]) -> list[Request]:
        others = batch.add_steady(shift)
        others = [request for request in others if request.num_scheduled_tokens < request.max_computed_tokens]
        # Answers in progress go ahead of a long prompt, which would leave them no budget.
        others.sort(key=lambda request: request.num_due_tokens > 1)
        return self._add_each(batch, others)

    def _add_each(self, batch: Batch, requests: list[Request]) -> list[Request]:
        """Returns those for which there is budget, but no page."""
        starved = []
        for request in requests:
            if not batch.num_free_tokens:
                break
            if self._seats.ensure_slot(request):
                self._add(batch, request)
            else:
                starved.append(request)
        return starved

    def _add(self, batch: Batch, request: Request) -> None:
        if num_tokens := self._seats.reach(request, min(request.num_due_tokens, batch.num_free_tokens)):
            positions = range(request.num_scheduled_tokens, request.num_scheduled_tokens + num_tokens)
            item = len(batch.requests)
            if num_tokens := self._pictures.place(request.pictures, positions, batch.number, item, batch.placements):
                batch.add(request, num_tokens)
        elif request.keeps_window:
            self._transfers.cancel(request, "there is no room to keep its sliding window any longer")

    def _preempt_youngest(self) -> None:
        # A request that is being stored cannot let go of its pages. It never starves either, so there is another.
        self._preempt(next(request for request in reversed(self._running) if request.transfer is not Direction.STORE))

    def _preempt(self, victim: Request) -> None:
        if victim.transfer is not None:
            self._transfers.cancel(victim, "the request was preempted")
        self.remove(victim)
        self._waiting.put_first(victim)
        victim.num_preemptions += 1
        self._counters.num_preemptions += 1

    def _admit_waiting(self, batch: Batch) -> None:
        if not self._waiting.has_candidates or not self._seats.has_free_row:
            return
        num_spare_pages = self._seats.headroom_pages([*self._running, *self._loading])
        for request in self._waiting.candidates(MAX_CANDIDATES):
            if self._is_worth_waiting(request, batch):
                continue
            if not self._seats.adapters.has_room_for(request.adapter):
                if self._waiting.may_be_overtaken(request):
                    continue
                return
            if not self._can_begin(request, batch):
                return
            num_spare_pages += self._seats.headroom_pages([request])
            # Alone, a request needs no headroom: it was checked to fit the pool.
            if not self._seats.take(request, num_spare_pages if self._running or self._loading else 0):
                return
            self._waiting.admit(request)
            self._begin(request, batch)

    def _is_worth_waiting(self, request: Request, batch: Batch) -> bool:
        """Whether another request is about to cache half or more of what is new to both, as samples of a prompt do."""
        page_size, (namespace, token_ids, max_cached_tokens) = self._cache.page_size, request.cache_key
        for other in chain(batch.prefilling, self._loading) if self._cache.reuses_prefixes else ():
            assert other.seat is not None
            start = other.seat.allocation.prefix.depth * page_size
            end = start + max((len(token_ids) - start) // (2 * page_size), 1) * page_size
            if (
                end <= min(max_cached_tokens, len(other.token_ids))
                and other.key_ids[end - 1] == token_ids[end - 1]  # spares most of them the copies below
                and (other.namespace, other.key_ids[:end]) == (namespace, token_ids[:end])
                and self._cache.count_cached_tokens(request.cache_key) < end
            ):
                return True
        return False

    def _can_begin(self, request: Request, batch: Batch) -> bool:
        is_still_seated = request.seat is not None  # preempted, with a step in flight
        if is_still_seated or not self._seats.has_free_row:
            return False
        if request.transfer is Direction.LOAD or len(request.token_ids) <= batch.num_free_tokens:
            return True
        # A prompt is cut only if it would not fit the next step either, in place of this step's prompts.
        num_due_tokens = len(request.token_ids) - self._cache.count_cached_tokens(request.cache_key)
        fits_next_step = num_due_tokens <= batch.num_free_tokens + batch.num_prefill_tokens
        return num_due_tokens <= batch.num_free_tokens or (batch.num_free_tokens > 0 and not fits_next_step)

    def _begin(self, request: Request, batch: Batch) -> None:
        assert request.seat is not None
        if request.cached_tokens is None:
            request.cached_tokens = CachedTokens(device=min(request.num_scheduled_tokens, request.num_prompt_tokens))
            request.stopwatch.start()
            self._counters.queue_time_s.add(time.monotonic() - request.arrived_at)
            self._counters.num_prompt_tokens += request.num_prompt_tokens
            self._counters.num_cached_tokens += request.cached_tokens.device
        if request.transfer is Direction.LOAD:
            self._loading[request] = None
            self._cache.skip_to(request.seat.allocation, request.count_loaded_tokens(self._cache.page_size))
            self._transfers.load(request, Lease(request.seat.allocation.page_tables, request.num_scheduled_tokens))
        elif self._tiers.restore(request):
            self._loading[request], request.is_restoring = None, True
        else:
            self._running[request] = None
            self._add(batch, request)
