"""What a service's routers have told the operator. It is only in memory: losing it merely delays a decision."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from splitserve.protocol.report import Load, RouterReport
from splitserve_operator.resource.rules import MAX_SCALE_IN_S
from splitserve_operator.resource.spec import WORKER_ROLES, WorkerRole

DEMAND_WINDOW_S = 10


@dataclass(frozen=True, slots=True)
class Demand:
    """Each role's mean load during one window."""

    began_at: datetime
    loads: dict[WorkerRole, Load]


@dataclass(frozen=True)
class Reports:
    latest: Sequence[RouterReport] = ()  # one for each router that answered
    failure: str | None = None  # why some router did not
    demands: Sequence[Demand] = ()  # the oldest first, with no gap
    failing_since: datetime | None = None  # since when there has always been one that did not


class DemandLog:
    """Evens out the routers' snapshots, since a queue can be full at one moment and empty at the next."""

    def __init__(self) -> None:
        self.demands: deque[Demand] = deque(maxlen=MAX_SCALE_IN_S // DEMAND_WINDOW_S + 2)
        self._window: list[Demand] = []

    def add(self, now: datetime, reports: Sequence[RouterReport]) -> None:
        if not reports:  # an unknown load must not pass for none
            self.demands.clear()
            self._window.clear()
            return
        if self._window and (now - self._window[0].began_at).total_seconds() >= DEMAND_WINDOW_S:
            means = {role: _mean([each.loads[role] for each in self._window]) for role in WORKER_ROLES}
            self.demands.append(Demand(self._window[0].began_at, means))
            self._window.clear()
        # Each router sees all the engines' requests, whoever sent them.
        self._window.append(
            Demand(now, {role: _most([each.loads.get(role, Load()) for each in reports]) for role in WORKER_ROLES})
        )


def _most(loads: list[Load]) -> Load:
    return max(loads, key=lambda load: load.kv_usage)


def _mean(loads: list[Load]) -> Load:
    return Load(
        num_queued_tokens=sum(load.num_queued_tokens for load in loads) // len(loads),
        kv_usage=sum(load.kv_usage for load in loads) / len(loads),
    )
