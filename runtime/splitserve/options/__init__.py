"""Launch options: one frozen dataclass per part, read from flags, keyword arguments or a resource's `options`."""

from splitserve.options.groups import (
    ClusterOptions,
    FrontendOptions,
    HandoffOptions,
    HealthOptions,
    HttpOptions,
    LogOptions,
    ModelOptions,
    Role,
    RoutingOptions,
    RunnerOptions,
    SchedulerOptions,
    SessionOptions,
)
from splitserve.options.parallel import ParallelOptions
from splitserve.options.parsing import add_flags, flatten, from_mapping, from_namespace, option, to_argv
from splitserve.options.roots import RouterOptions, ServeOptions
from splitserve.options.telemetry import MetricsOptions, RequestLogOptions, TraceOptions
from splitserve.options.tiers import TierOptions

__all__ = [
    "ClusterOptions",
    "FrontendOptions",
    "HandoffOptions",
    "HealthOptions",
    "HttpOptions",
    "LogOptions",
    "MetricsOptions",
    "ModelOptions",
    "ParallelOptions",
    "RequestLogOptions",
    "Role",
    "RouterOptions",
    "RoutingOptions",
    "RunnerOptions",
    "SchedulerOptions",
    "ServeOptions",
    "SessionOptions",
    "TierOptions",
    "TraceOptions",
    "add_flags",
    "flatten",
    "from_mapping",
    "from_namespace",
    "option",
    "to_argv",
]
