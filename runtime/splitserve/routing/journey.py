"""Where a request has been, and when. All times are on this process's monotonic clock."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.protocol.messages import Output
from splitserve.routing.placement import Route


class FirstOutput(NamedTuple):
    at: float
    output: Output


@dataclass(slots=True)
class Leg:
    """One attempt."""

    route: Route
    position: int  # the tokens that the answer had before it
    of_answerer: FirstOutput | None = None
    of_prefiller: FirstOutput | None = None
    heard_at: float | None = None  # when its latest tokens came
    ended_at: float | None = None
    cause: str = ""  # why the request had to go on elsewhere


@dataclass(slots=True)
class Journey:
    began_at: float = field(default_factory=time.monotonic)
    legs: list[Leg] = field(default_factory=list)

    def begin_leg(self, route: Route, position: int) -> None:
        self.legs.append(Leg(route, position))

    def end_leg(self, cause: str = "") -> None:
        if self.legs and (leg := self.legs[-1]).ended_at is None:
            leg.ended_at, leg.cause = time.monotonic(), cause

    def forget_leg(self) -> None:
        """Its engine had no room, so the request is still in the queue."""
        self.legs.pop()

    def on_output(self, output: Output) -> None:
        if output.token_ids or output.laps_s:
            leg = self.legs[-1]
            leg.heard_at = time.monotonic()
            if leg.of_answerer is None:
                leg.of_answerer = FirstOutput(leg.heard_at, output)

    def on_prefill_output(self, output: Output) -> None:
        if output.laps_s:
            self.legs[-1].of_prefiller = FirstOutput(time.monotonic(), output)
