"""All the options of `splitserve serve`, and all those of `splitserve router`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from splitserve.options.adapters import AdapterOptions
from splitserve.options.compatibility import Feature, features_in, refuse_pairs
from splitserve.options.groups import (
    ClusterOptions,
    FrontendOptions,
    GuidanceOptions,
    HandoffOptions,
    HealthOptions,
    HttpOptions,
    LogOptions,
    ModelOptions,
    RoutingOptions,
    RunnerOptions,
    SchedulerOptions,
    SessionOptions,
)
from splitserve.options.moot import router_warnings, worker_warnings
from splitserve.options.parallel import ParallelOptions
from splitserve.options.sglang import FOREIGN_FLAGS, ForeignFlag
from splitserve.options.speculation import SpeculationOptions
from splitserve.options.telemetry import MetricsOptions, RequestLogOptions, TraceOptions
from splitserve.options.tiers import TierOptions


@dataclass(frozen=True)
class ServeOptions:
    """All options of one worker. Only the code that assembles a process sees this whole."""

    model: ModelOptions
    runner: RunnerOptions
    parallel: ParallelOptions
    scheduler: SchedulerOptions
    guidance: GuidanceOptions
    adapters: AdapterOptions
    speculation: SpeculationOptions
    sessions: SessionOptions
    handoff: HandoffOptions
    tiers: TierOptions
    cluster: ClusterOptions
    frontend: FrontendOptions
    http: HttpOptions
    health: HealthOptions
    log: LogOptions
    request_log: RequestLogOptions
    metrics: MetricsOptions
    trace: TraceOptions

    foreign_flags: ClassVar[Mapping[str, ForeignFlag]] = FOREIGN_FLAGS

    def __post_init__(self) -> None:
        refuse_pairs(self.features)

    @property
    def features(self) -> set[Feature]:
        return features_in(*vars(self).values())

    def warnings(self) -> list[str]:
        return worker_warnings(self)


@dataclass(frozen=True)
class RouterOptions:
    """The options of `splitserve router`, apart from where its workers are."""

    routing: RoutingOptions
    http: HttpOptions
    log: LogOptions
    request_log: RequestLogOptions
    metrics: MetricsOptions
    trace: TraceOptions

    foreign_flags: ClassVar[Mapping[str, ForeignFlag]] = {}

    def warnings(self) -> list[str]:
        return router_warnings(self)
