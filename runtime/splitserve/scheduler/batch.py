"""One step, while it is being filled and until its result is in."""

from collections.abc import Iterable
from itertools import islice

from splitserve.scheduler.pictures import Placement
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
        self.placements: list[Placement] = []
        self._num_steady = 0
        self._page_size = capacity.page_size
        self._rows: list[int] = []
        self._num_new_tokens: list[int] = []
        self._setups: list[RowSetup] = []
        self._grants: list[PageGrant] = []

    @property
    def unsteady(self) -> Iterable[tuple[Request, int]]:
        """Those that came by `add`, with their lengths."""
        return zip(self.requests[self._num_steady :], self.lengths[self._num_steady :], strict=True)

    def add_steady(self, requests: Iterable[Request]) -> list[Request]:
        """Begin with those that need one token and nothing else, as most do in most steps. Returns the others."""
        entries, rows, lengths, number = self.requests, self._rows, self.lengths, self.number
        candidates, others = iter(requests), []
        for request in islice(candidates, self.num_free_tokens):
            length = request.num_scheduled_tokens + 1
            if length <= request.max_steady_tokens and request.seat is not None:
                request.num_scheduled_tokens = length
                request.last_step = number
                entries.append(request)
                rows.append(request.seat.row)
                lengths.append(length)
            else:
                others.append(request)
        self._num_steady, self._num_new_tokens = len(entries), [1] * len(entries)
        self.num_free_tokens -= len(entries)
        return [*others, *candidates]

    def add(self, request: Request, num_tokens: int) -> None:
        """Its allocation has the pages for them."""
        assert request.seat is not None
        seat = request.seat
        row, page_tables = seat.row, seat.allocation.page_tables
        if is_first := not request.num_granted_pages:
            token_ids, num_computed_tokens = request.token_ids[:], request.num_scheduled_tokens
            self._setups.append(
                RowSetup(
                    row,
                    token_ids,
                    num_computed_tokens,
                    request.sampling,
                    seat.extras,
                    seat.adapter,
                    request.num_prompt_tokens,
                    request.pictures,
                )
            )
        for group, first_index in enumerate(request.num_granted_pages or [0] * len(page_tables)):
            if first_index < len(page_tables[group]):
                self._grants.append(PageGrant(group, row, first_index, page_tables[group][first_index:]))
        request.num_granted_pages = list(map(len, page_tables))
        if num_tokens > 1 or is_first:
            self.prefilling.append(request)
            self.num_prefill_tokens += num_tokens
        request.num_scheduled_tokens += num_tokens
        if request.num_scheduled_tokens >= len(request.token_ids):
            num_slots = min(request.num_granted_pages) * self._page_size
            request.max_steady_tokens = min(num_slots, request.max_computed_tokens)
        request.last_step = self.number
        self.requests.append(request)
        self.lengths.append(request.num_scheduled_tokens)
        self._rows.append(row)
        self._num_new_tokens.append(num_tokens)
        self.num_free_tokens -= num_tokens

    def to_plan(self) -> StepPlan:
        return StepPlan(self._setups, self._grants, self._rows, self._num_new_tokens, self.lengths, self.placements)
