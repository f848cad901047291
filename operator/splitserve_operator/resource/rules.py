"""The sections that say when workers come and go: rollouts, autoscaling and idling."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from splitserve.protocol.report import Load
from splitserve_operator.resource.schema import DURATION_RULE, MAX_REPLICAS, Duration, Schema, cel, seconds_of

MAX_SCALE_IN_S = 3600
STEPS_ADVICE = "each step must have more traffic than the one before"
EXTERNAL_ADVICE = "give either max, which must be at least min, or external: true and nothing else"
SCALE_IN_ADVICE = "must be at most 1h"

Positive = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]


class Step(Schema):
    traffic: Annotated[int, Field(ge=1, le=99)] = Field(description="The percentage of requests for the new revision.")
    hold: Duration = Field(description="How long it keeps that share.", json_schema_extra=DURATION_RULE)


class RolloutSpec(Schema):
    max_surge: Positive = Field(default=1, description="How many workers of each role are replaced at a time.")
    steps: list[Step] = Field(default=[], max_length=16, description="A canary's shares, before it gets all traffic.")
    max_error_percent: Annotated[float, Field(ge=0, le=100)] = Field(
        default=1, description="By how many points a canary's failed and resumed requests may exceed the others'."
    )
    max_slowdown_percent: Annotated[int, Field(ge=0, le=1_000_000)] = Field(
        default=100, description="How much longer than the others a canary may take for a token."
    )
    progress_deadline: Duration = Field(
        default="1h",
        description="How long a new worker may take to get ready, before the service is Stalled.",
        json_schema_extra=DURATION_RULE,
    )
    drain_timeout: Duration | None = Field(
        default=None,
        description="How long a worker with no peer may take to finish its streams. Default: 10m.",
        json_schema_extra=DURATION_RULE,
    )

    @field_validator("steps")
    @classmethod
    def _check_steps(cls, steps: list[Step]) -> list[Step]:
        if any(first.traffic >= second.traffic for first, second in pairwise(steps)):
            raise ValueError(STEPS_ADVICE)
        return steps


class Autoscaling(Schema):
    min: Positive = Field(default=1, description="The fewest workers.")
    max: Positive | None = Field(default=None, description="The most workers.")
    scale_in_after: Duration = Field(
        default="5m",
        description="How long fewer workers must have been enough, before some are removed.",
        json_schema_extra=DURATION_RULE,
    )
    external: bool = Field(default=False, description="An HPA or KEDA drives the PodSet.")

    def engines_for(self, load: Load) -> float:
        """How many would carry `load` at just the target."""
        raise NotImplementedError

    @field_validator("scale_in_after")
    @classmethod
    def _check_patience(cls, duration: str) -> str:
        if seconds_of(duration) > MAX_SCALE_IN_S:
            raise ValueError(SCALE_IN_ADVICE)
        return duration

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if not (self.model_fields_set == {"external"} if self.external else self.min <= (self.max or 0)):
            raise ValueError(EXTERNAL_ADVICE)
        return self


def _limits_rule(target: str) -> dict[str, Any]:
    others = " || ".join(f"has(self.{field})" for field in ("min", "max", "scaleInAfter", target))
    is_ordered = "has(self.max) && (!has(self.min) || self.min <= self.max)"
    return cel(f"has(self.external) && self.external ? !({others}) : {is_ordered}", EXTERNAL_ADVICE)


class PrefillScaling(Autoscaling):
    model_config = ConfigDict(json_schema_extra=_limits_rule("queuedTokens"))

    queued_tokens: Annotated[int, Field(ge=1, le=2**31 - 1)] = Field(
        default=8192, description="The prompt tokens that should wait at each engine, on average."
    )

    def engines_for(self, load: Load) -> float:
        return load.num_queued_tokens / self.queued_tokens


class DecodeScaling(Autoscaling):
    model_config = ConfigDict(json_schema_extra=_limits_rule("kvUsage"))

    kv_usage: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.75, description="The share of each engine's KV pool that requests should need, on average."
    )

    def engines_for(self, load: Load) -> float:
        return load.kv_usage / self.kv_usage


class IdleSpec(Schema):
    after: Duration = Field(description="How long no request must have come.", json_schema_extra=DURATION_RULE)
    wake_timeout: Duration = Field(
        default="10m", description="How long a router holds a request for a worker.", json_schema_extra=DURATION_RULE
    )
