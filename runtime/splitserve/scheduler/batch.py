"""One step, while it is being filled and until its result is in."""

from collections.abc import Iterable, Mapping
from itertools import islice

from splitserve.scheduler.pictures import Placement
from splitserve.scheduler.request import Request
from splitserve.scheduler.step import Capacity, DraftShape, PageGrant, RowSetup, StepPlan


class Batch:
    def __init__(self, number: int, capacity: Capacity) -> None:
        self.number = number
        self.num_stages = capacity.num_stages
        self.num_free_tokens = capacity.max_step_tokens
        self.requests: list[Request] = []
        self.lengths: list[int] = []  # each request's computed tokens after this step, or more until rounds are settled
        self.prefilling: list[Request] = []  # those that begin, or compute more than one token
        self.num_prefill_tokens = 0
        self.placements: list[Placement] = []
        self.draft: DraftShape | None = None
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
        row = seat.row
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
        self._grant_pages(request)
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

    def add_drafts(self, shape: DraftShape) -> None:
        """Each allocation has the pages for them."""
        self.draft = shape
        self.num_free_tokens -= len(self.requests) * (shape.num_nodes - 1)
        self.lengths = [length + shape.depth for length in self.lengths]
        for request in self.requests:
            request.num_scheduled_tokens += shape.depth
            self._grant_pages(request)

    def shorten(self, num_tokens: Mapping[Request, int]) -> None:
        self.lengths = [each - num_tokens.get(key, 0) for key, each in zip(self.requests, self.lengths, strict=True)]

    def to_plan(self) -> StepPlan:
        entries = self._rows, self._num_new_tokens, self.lengths
        return StepPlan(self._setups, self._grants, *entries, self.placements, self.draft)

    def _grant_pages(self, request: Request) -> None:
        assert request.seat is not None
        row, page_tables = request.seat.row, request.seat.allocation.page_tables
        for group, first_index in enumerate(request.num_granted_pages or [0] * len(page_tables)):
            if first_index < len(page_tables[group]):
                self._grants.append(PageGrant(group, row, first_index, page_tables[group][first_index:]))
        request.num_granted_pages = list(map(len, page_tables))
