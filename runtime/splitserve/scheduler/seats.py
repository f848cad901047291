"""Who holds which row, pages and adapter slot, and when they come back."""

from collections.abc import Iterable

from splitserve.cache.kv import KvCache
from splitserve.cache.pool import PoolCorruptedError
from splitserve.scheduler.adapters import AdapterSlots
from splitserve.scheduler.request import Request, Seat

MAX_HEADROOM_TOKENS = 256
GROWTH_TOKENS = 128


class Seats:
    def __init__(self, num_rows: int, cache: KvCache, adapters: AdapterSlots) -> None:
        self.adapters = adapters
        self.num_retired_steps = 0
        self.max_taken = num_rows
        self._cache = cache
        self._num_rows = num_rows
        self._free_rows = list(reversed(range(num_rows)))
        self._max_headroom_pages = cache.pages_for(MAX_HEADROOM_TOKENS)
        self._leaving: dict[Request, Seat] = {}  # given up, but a step or a transfer may still touch them

    @property
    def num_taken(self) -> int:
        return self._num_rows - len(self._free_rows)

    @property
    def has_free_row(self) -> bool:
        return self.num_taken < self.max_taken

    @property
    def expects_returns(self) -> bool:
        return bool(self._leaving)

    def headroom_pages(self, requests: Iterable[Request]) -> int:
        """What admission leaves free for these to grow into: half of what each may yet need, up to a cap.

        Most answers end early and not all at once, so reserving everything would waste the pool. Reserving nothing
        would preempt a request, and admit it again, every few steps.
        """
        page_size, cap = self._cache.page_size, self._max_headroom_pages
        growths = (request.max_computed_tokens - len(request.token_ids) for request in requests)
        return sum(min(-(-num_tokens // (2 * page_size)), cap) for num_tokens in growths)

    def take(self, request: Request, num_spare_pages: int) -> Seat | None:
        """Seat a request, with pages for all its known tokens: once begun, a prompt never runs out of memory."""
        allocation = self._cache.allocate(request.cache_key, num_spare_pages)
        if allocation is None:
            return None
        adapter = None if request.adapter is None else self.adapters.take(request.adapter)
        request.seat = Seat(self._free_rows.pop(), allocation, request.extras, adapter)
        request.num_scheduled_tokens = allocation.prefix.depth * self._cache.page_size
        request.num_granted_pages, request.max_steady_tokens = [], 0
        return request.seat

    def ensure_slot(self, request: Request) -> bool:
        """Find room for one more token, if there is any. While all could, it takes several pages, to ask less often."""
        assert request.seat is not None
        cache, allocation = self._cache, request.seat.allocation
        if request.num_scheduled_tokens < allocation.num_pages * cache.page_size:
            return True
        num_pages = cache.pages_for(min(GROWTH_TOKENS, request.max_computed_tokens - request.num_scheduled_tokens))
        is_plentiful = cache.num_available_pages >= self._num_rows * cache.pages_for(GROWTH_TOKENS)
        return (is_plentiful and cache.grow(allocation, num_pages)) or cache.grow(allocation, 1)

    def reach(self, request: Request, num_tokens: int) -> int:
        """Of that many more tokens, those that its next step can have. None until a step or a transfer has ended."""
        assert request.seat is not None
        start = request.num_scheduled_tokens
        if request.last_step <= self.num_retired_steps:
            self._slide(request, start)
        return self._cache.reach(request.seat.allocation, start + num_tokens) - start

    def reserve(self, request: Request, num_tokens: int) -> bool:
        """Find room for that many tokens past its scheduled ones, if there is any."""
        assert request.seat is not None
        cache, allocation, end = self._cache, request.seat.allocation, request.num_scheduled_tokens + num_tokens
        num_missing_pages = cache.pages_for(end) - allocation.num_pages
        has_pages = num_missing_pages <= 0 or cache.grow(allocation, num_missing_pages)
        return has_pages and cache.reach(allocation, end) == end

    def can_compute(self, request: Request, position: int) -> bool:
        assert request.seat is not None
        return self._cache.can_compute(request.seat.allocation, position)

    def ensure_known_tokens(self, request: Request) -> bool:
        """Find room for tokens that the request was given after it took its seat, if there is enough."""
        assert request.seat is not None
        allocation = request.seat.allocation
        return self._cache.grow(allocation, self._cache.pages_for(len(request.token_ids)) - allocation.num_pages)

    def publish(self, request: Request) -> None:
        """Offer a request's KV to later steps. They run in order, so KV that is still in flight is as good as there."""
        assert request.seat is not None
        num_tokens = min(request.num_scheduled_tokens, len(request.token_ids))
        self._cache.publish(request.seat.allocation, request.key_ids, num_tokens)

    def give_up(self, request: Request) -> None:
        """The request gets no more steps in its seat, if it has one. The seat is freed once nothing touches it."""
        if request.seat is not None:
            self.publish(request)
            self._leaving[request] = request.seat
            self.reclaim(request)

    def retire_step(self, lengths: Iterable[tuple[Request, int]]) -> None:
        """`lengths` has those requests of the step that may have begun a page."""
        for request, length in lengths:
            self._slide(request, length)
        self.num_retired_steps += 1
        for request in list(self._leaving):
            self.reclaim(request)

    def reclaim(self, request: Request) -> None:
        if request in self._leaving and request.last_step <= self.num_retired_steps and not request.is_lent:
            seat = self._leaving.pop(request)
            self._free_rows.append(seat.row)
            self._cache.release(seat.allocation)
            if seat.adapter is not None:
                self.adapters.release(seat.adapter)
            request.seat = None

    def check_idle(self) -> None:
        if len(self._free_rows) != self._num_rows:
            raise PoolCorruptedError(f"{len(self._free_rows)} of {self._num_rows} rows are free, with no request left")
        if not self.adapters.is_idle:
            raise PoolCorruptedError("an adapter's slot is in use, with no request left")
        self._cache.check_idle()

    def _slide(self, request: Request, num_tokens: int) -> None:
        assert request.seat is not None
        if not request.keeps_window:
            self._cache.slide(request.seat.allocation, request.key_ids, num_tokens)
