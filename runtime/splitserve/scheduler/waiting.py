"""Requests that have no seat, and the order in which they get one."""

import bisect
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, islice

from splitserve.scheduler.policies import Policy
from splitserve.scheduler.request import Request

MAX_QUEUED_TOKENS = 2**27  # 512 MiB of ids
MAX_QUEUED_PIXEL_BYTES = 4 * 2**30
# Once so many have been admitted ahead of the oldest request, it goes next. So no priority or policy starves anyone.
MAX_OVERTAKES = 16
EXTRA_ROOM_FOR_RESUMED = 4096  # a full queue must not end an answer that a client is reading


class WaitingQueue:
    """A request whose guide or transfer is not ready yet is *parked*: it counts, but holds up nobody."""

    def __init__(self, max_requests: int, policy: Policy) -> None:
        self.num_tokens = 0
        self._num_pixel_bytes = 0
        self._max_requests = max_requests
        self._policy = policy
        self._num_tokens_of: dict[Request, int] = {}  # on arrival; steps in flight may still add to a preempted one
        self._preempted: dict[Request, None] = {}
        self._resumed: dict[Request, None] = {}  # they go next after those
        self._line: OrderedDict[Request, None] = OrderedDict()  # oldest first
        self._lines_by_priority: dict[int, OrderedDict[Request, None]] = {}
        self._priorities: list[int] = []  # of those lines, ascending
        self._num_overtakes = 0
        self._may_pass: Callable[[Request], bool] | None = None

    def __len__(self) -> int:
        return len(self._num_tokens_of)

    @property
    def num_preempted(self) -> int:
        return len(self._preempted)

    @property
    def has_candidates(self) -> bool:
        return bool(self._line or self._preempted or self._resumed)

    def has_room_for(self, request: Request) -> bool:
        max_requests = self._max_requests + EXTRA_ROOM_FOR_RESUMED * request.is_resumed
        has_room_for_pixels = (
            self._num_pixel_bytes < MAX_QUEUED_PIXEL_BYTES or request.is_resumed or not request.pictures
        )
        return len(self) < max_requests and self.num_tokens < MAX_QUEUED_TOKENS and has_room_for_pixels

    def admit_only(self, may_pass: Callable[[Request], bool] | None) -> None:
        """Hold all other requests back, until this is called with None."""
        self._may_pass = may_pass

    def candidates(self, limit: int) -> list[Request]:
        """The next `limit` to be admitted, in order. The policy sees only the oldest of the highest priorities."""
        begun = chain(reversed(self._preempted), self._resumed)
        if self._may_pass is not None:
            return list(islice(filter(self._may_pass, chain(begun, self._line)), limit))
        lines = (self._lines_by_priority[priority] for priority in reversed(self._priorities))
        ordered = self._policy(list(islice(chain.from_iterable(lines), limit)))
        if len(self._priorities) > 1:
            ordered.sort(key=lambda request: -request.priority)
        overdue = list(islice(self._line, 1)) if self._num_overtakes >= MAX_OVERTAKES else []
        return list(dict.fromkeys([*islice(begun, limit), *overdue, *ordered]))[:limit]

    def may_be_overtaken(self, request: Request) -> bool:
        """Whether others may go first, while this one waits for something that they do not need."""
        return request in self._line and (self._num_overtakes < MAX_OVERTAKES or request is not next(iter(self._line)))

    def park(self, request: Request) -> None:
        self._num_tokens_of[request] = len(request.token_ids)
        self.num_tokens += len(request.token_ids)
        self._num_pixel_bytes += request.num_pixel_bytes

    def line_up(self, request: Request) -> None:
        """Put a parked request at the end of the line. One that is in line keeps its place."""
        if request.is_resumed:
            self._resumed[request] = None
            return
        if request.priority not in self._lines_by_priority:
            bisect.insort(self._priorities, request.priority)
        self._lines_by_priority.setdefault(request.priority, OrderedDict())[request] = None
        self._line[request] = None

    def hold_back(self, request: Request) -> None:
        """Park a request again, if it is in line."""
        if request in self._line or request in self._resumed:
            self.discard(request)
            self.park(request)

    def put_first(self, request: Request) -> None:
        self.park(request)
        self._preempted[request] = None

    def admit(self, request: Request) -> None:
        self._num_overtakes += request in self._line
        self.discard(request)

    def discard(self, request: Request) -> None:
        self._num_pixel_bytes -= request.num_pixel_bytes if request in self._num_tokens_of else 0
        self.num_tokens -= self._num_tokens_of.pop(request, 0)
        self._preempted.pop(request, None)
        self._resumed.pop(request, None)
        if request not in self._line:
            return
        if request is next(iter(self._line)):
            self._num_overtakes = 0
        line = self._lines_by_priority[request.priority]
        del self._line[request], line[request]
        if not line:
            del self._lines_by_priority[request.priority]
            del self._priorities[bisect.bisect_left(self._priorities, request.priority)]
