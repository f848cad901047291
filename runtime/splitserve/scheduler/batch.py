"""One step, while it is being filled and until its result is in."""

from splitserve.scheduler.request import Request
from splitserve.scheduler.step import Capacity, PageGrant, RowSetup, StepPlan


class Batch:
    def __init__(self, number: int, capacity: Capacity) -> None:
        self.number = number
        self.num_free_tokens = capacity.max_step_tokens
        self.requests: list[Request] = []
        self.lengths: list[int] = []  # each request's computed tokens after this step
        self.prefilling: list[Request] = []  # those that begin, or compute more than one token
        self.num_prefill_tokens = 0
        self._page_size = capacity.page_size
        self._rows: list[int] = []
        self._num_new_tokens: list[int] = []
        self._setups: list[RowSetup] = []
        self._grants: list[PageGrant] = []

    def add_steady(self, requests: list[Request]) -> None:
        """One token each, for requests whose rows need nothing else. Most entries of most steps come this way."""
        requests = requests[: self.num_free_tokens]
        for request in requests:
            assert request.seat is not None
            request.num_scheduled_tokens += 1
            request.last_step = self.number
            self._rows.append(request.seat.row)
            self.lengths.append(request.num_scheduled_tokens)
        self.requests += requests
        self._num_new_tokens += [1] * len(requests)
        self.num_free_tokens -= len(requests)

    def add(self, request: Request) -> None:
        """As many of a request's due tokens as fit. Its allocation has the pages for them."""
        assert request.seat is not None
        row, allocation = request.seat
        if not request.num_granted_pages:
            self._setups.append(RowSetup(row, request.token_ids[:], request.num_scheduled_tokens, request.sampling))
        if (first_index := request.num_granted_pages) < allocation.num_pages:
            for group, page_table in enumerate(allocation.page_tables):
                self._grants.append(PageGrant(group, row, first_index, page_table[first_index:]))
            request.num_granted_pages = allocation.num_pages
            request.num_writable_tokens = min(allocation.num_pages * self._page_size, request.max_computed_tokens)
        num_tokens = min(request.num_due_tokens, self.num_free_tokens)
        if num_tokens > 1 or not first_index:
            self.prefilling.append(request)
            self.num_prefill_tokens += num_tokens
        request.num_scheduled_tokens += num_tokens
        request.last_step = self.number
        self.requests.append(request)
        self.lengths.append(request.num_scheduled_tokens)
        self._rows.append(row)
        self._num_new_tokens.append(num_tokens)
        self.num_free_tokens -= num_tokens

    def to_plan(self) -> StepPlan:
        return StepPlan(self._setups, self._grants, self._rows, self._num_new_tokens, self.lengths)
