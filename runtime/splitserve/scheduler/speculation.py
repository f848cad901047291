"""Which steps verify drafts, how deep those are, and what became of them.

A *round* is a step in which every row has caught up, and each gains from one token up to one more than the drafts'
depth. Until it is committed, its requests are counted as having gained the most.
"""

from collections.abc import Iterable, Sequence

from splitserve.protocol.status import DraftCounts
from splitserve.scheduler.batch import Batch
from splitserve.scheduler.counters import Counters
from splitserve.scheduler.request import Direction, Request
from splitserve.scheduler.seats import Seats
from splitserve.scheduler.step import Capacity, DraftShape, RoundOffer

# Evidence fades with each step, toward a hopeful guess. So drafts that were given up are tried again now and then.
PRIOR_ACCEPTANCE = 0.8
FADING = 0.99


def expected_tokens(acceptance: float, depth: int) -> float:
    """Of a round, where `acceptance` is a draft's chance once its parent is accepted."""
    return sum(acceptance**level for level in range(depth + 1))


class Speculation:
    """Of an engine without a proposer."""

    def deepen(self, batch: Batch) -> None:
        """Make a round of a step that has been filled, if that is possible and pays."""

    def settle(self, batch: Batch, token_ids: Sequence[list[int]], later_batches: Iterable[Batch]) -> None:
        """Before a step is committed, make its lengths exact."""


class Drafting(Speculation):
    def __init__(self, capacity: Capacity, seats: Seats, counters: Counters) -> None:
        self._offers, self._context_length = capacity.rounds, capacity.context_length
        self._seats = seats
        self._counters = counters
        self._num_accepted = self._num_tried = 0.0

    def deepen(self, batch: Batch) -> None:
        if batch.num_stages > 1 and batch.number > self._seats.num_retired_steps + 1:
            return  # the last stage drafts, so the others would stand still until it is free
        if not batch.requests or batch.prefilling or (shape := self._best_shape(len(batch.requests))) is None:
            return
        if not all(map(_is_answering, batch.requests)) or max(batch.lengths) + shape.num_slots > self._context_length:
            return
        if all(self._seats.reserve(request, shape.num_slots - 1) for request in batch.requests):
            batch.add_drafts(shape)

    def settle(self, batch: Batch, token_ids: Sequence[list[int]], later_batches: Iterable[Batch]) -> None:
        depth = batch.draft.depth if batch.draft else 0
        if depth:
            num_unused = {each: depth + 1 - len(ids) for each, ids in zip(batch.requests, token_ids, strict=True)}
            for each in (batch, *later_batches):
                each.shorten(num_unused)
            for request, num_tokens in num_unused.items():
                request.num_scheduled_tokens -= num_tokens
        num_passes = num_accepted = num_refusals = 0
        for request, length, ids in zip(batch.requests, batch.lengths, token_ids, strict=True):
            if length >= len(request.token_ids) > request.num_prompt_tokens and not request.is_finished:
                request.unreported_drafts = DraftCounts(1, depth, len(ids) - 1).plus(request.unreported_drafts)
                num_passes += 1
                num_accepted += len(ids) - 1
                num_refusals += len(ids) <= depth
        self._num_accepted = self._num_accepted * FADING + num_accepted
        self._num_tried = self._num_tried * FADING + num_accepted + num_refusals
        self._counters.drafts = DraftCounts(num_passes, num_passes * depth, num_accepted).plus(self._counters.drafts)

    def _best_shape(self, num_entries: int) -> DraftShape | None:
        acceptance = (self._num_accepted + PRIOR_ACCEPTANCE) / (self._num_tried + 1)

        def speed_up(offer: RoundOffer) -> float:
            return expected_tokens(acceptance, offer.shape.depth) / offer.costs[num_entries - 1]

        best = max((offer for offer in self._offers if num_entries <= len(offer.costs)), key=speed_up, default=None)
        return best.shape if best and speed_up(best) >= 1 else None


def _is_answering(request: Request) -> bool:
    has_caught_up = request.num_scheduled_tokens >= max(len(request.token_ids), request.num_prompt_tokens + 1)
    return has_caught_up and request.transfer is not Direction.STORE
