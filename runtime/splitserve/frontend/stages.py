"""An answer's journey as the stages that a trace and the live page show.

Engines tell how long their stages took, never when. Each is laid back from the moment at which it was told, so no two
machines' clocks are compared, and the time before an engine's first stage is the queue.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal

from splitserve.frontend.answer import Answer
from splitserve.protocol.messages import CachedTokens
from splitserve.routing.journey import FirstOutput, Leg
from splitserve.routing.link import EngineLink

MAX_TRACED_ANSWERS = 16  # of one call, which may have thousands

StageName = Literal["prepare", "queue", "restore", "prefill", "transfer", "decode", "wait", "migration"]

_STAGE_OF_LAP: dict[str, StageName] = {
    "restore": "restore",
    "receive": "transfer",
    "prefill": "prefill",
    "send": "transfer",
}


@dataclass(frozen=True)
class Stage:
    name: StageName
    began_at: float  # this and the next on the monotonic clock
    ended_at: float
    engine: EngineLink | None = None  # of a migration, the one that took over
    num_tokens: int | None = None  # that it moved or generated; of a migration, those before it
    cached_tokens: CachedTokens | None = None  # of the prompt, which its engine did not compute
    source: EngineLink | None = None  # this and the next of a migration
    cause: str = ""


def stages_of(answer: Answer) -> Iterator[Stage]:
    """So far, if the answer is still growing."""
    journey, now = answer.generation.journey, time.monotonic()
    yield Stage("prepare", answer.arrived_at, journey.began_at)
    since = journey.began_at
    for leg, successor in zip_longest(journey.legs, journey.legs[1:]):
        yield from _before_first_token(leg, since, now)
        position = successor.position if successor else answer.num_tokens
        if leg.of_answerer and leg.heard_at and position > leg.position:
            at, output = leg.of_answerer
            yield Stage("decode", at, leg.heard_at, leg.route.answerer, position - leg.position, output.cached_tokens)
        since = leg.ended_at or now
        if leg.cause:
            yield Stage(
                "migration",
                leg.heard_at or since,
                _end_of_opening(successor, now) if successor else now,
                successor.route.answerer if successor else None,
                position,
                source=leg.route.answerer,
                cause=leg.cause,
            )
    if not journey.legs:
        yield Stage("queue", since, now)


def _end_of_opening(leg: Leg, now: float) -> float:
    return leg.of_answerer.at if leg.of_answerer else leg.ended_at or now


def _before_first_token(leg: Leg, since: float, now: float) -> list[Stage]:
    route, end = leg.route, _end_of_opening(leg, now)
    stages = _laps(leg.of_answerer, route.answerer)
    if route.prefiller and leg.of_prefiller:
        # The receiver's lap also has its wait for the prefill, which the sender tells apart.
        own = [stage for stage in stages if stage.name != "transfer"]
        received_at = next((stage.ended_at for stage in stages if stage.name == "transfer"), end)
        stages = _ending_by(received_at, _laps(leg.of_prefiller, route.prefiller)) + own
    elif route.prefiller and [stage.name for stage in stages] == ["transfer"]:
        stages = [replace(stages[0], name="prefill", engine=route.prefiller)]  # the sender has not reported yet
    if not stages:
        return [Stage("wait", since, end, route.answerer)]
    cached = leg.of_answerer.output.cached_tokens if leg.of_answerer else None
    num_moved = (cached and cached.peer) or None
    stages = [replace(stage, num_tokens=num_moved) if stage.name == "transfer" else stage for stage in stages]
    first = stages[0]
    # The copy of a move begins while the last engine still answers.
    return [Stage("queue", since, first.began_at, first.engine), *stages] if since < first.began_at else stages


def _ending_by(received_at: float, stages: list[Stage]) -> list[Stage]:
    """A sender learns of its handoff's end only between two steps, and its report may be read late."""
    delay_s = max([0, *(stage.ended_at - received_at for stage in stages if stage.name == "prefill")])
    return [
        replace(
            stage,
            began_at=min(stage.began_at - delay_s, received_at),
            ended_at=min(stage.ended_at - delay_s, received_at),
        )
        for stage in stages
    ]


def _laps(told: FirstOutput | None, engine: EngineLink) -> list[Stage]:
    if told is None or not told.output.laps_s:
        return []
    stages, began_at = [], told.at - sum(told.output.laps_s.values())
    for lap, duration_s in told.output.laps_s.items():
        if name := _STAGE_OF_LAP.get(lap):  # a newer engine may know more
            cached = told.output.cached_tokens if name == "prefill" else None
            stages.append(Stage(name, began_at, began_at + duration_s, engine, cached_tokens=cached))
        began_at += duration_s
    return stages
