"""Requests that have no seat: first come, first served."""

from collections import OrderedDict

from splitserve.scheduler.request import Request

MAX_QUEUED_TOKENS = 2**27  # 512 MiB of ids


class WaitingQueue:
    """A request whose transfer is not ready yet is *parked*: it counts, but holds up nobody."""

    def __init__(self, max_requests: int) -> None:
        self.num_tokens = 0
        self._max_requests = max_requests
        self._num_tokens_of: dict[Request, int] = {}  # on arrival; steps in flight may still add to a preempted one
        self._line: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._num_tokens_of)

    @property
    def is_full(self) -> bool:
        return len(self) >= self._max_requests or self.num_tokens >= MAX_QUEUED_TOKENS

    @property
    def first(self) -> Request | None:
        return next(iter(self._line), None)

    def park(self, request: Request) -> None:
        self._num_tokens_of[request] = len(request.token_ids)
        self.num_tokens += len(request.token_ids)

    def line_up(self, request: Request) -> None:
        """Put a parked request at the end of the line. One that is in line keeps its place."""
        self._line[request] = None

    def put_first(self, request: Request) -> None:
        self.park(request)
        self.line_up(request)
        self._line.move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        self.num_tokens -= self._num_tokens_of.pop(request, 0)
        self._line.pop(request, None)
