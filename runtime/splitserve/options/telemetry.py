"""The options for what a server tells about its own clients' requests. Workers and routers have the same ones."""

import re
from dataclasses import dataclass, fields
from typing import Annotated

from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.buckets import bounds_by_rule, checked_bounds
from splitserve.options.parsing import option
from splitserve.options.values import flag_of

Folder = Annotated[str, Meta(min_length=1, max_length=4096)]

_ENDPOINT = re.compile(r"(https?://)?([\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?(/[\w./~%-]*)?", re.ASCII)


@dataclass(frozen=True)
class RequestLogOptions:
    log_requests: bool = option(False, "Log a line of JSON when each request starts, and when each answer ends.")
    log_requests_level: Annotated[int, Meta(ge=0, le=3)] = option(
        2, "0 logs ids and counts, 1 adds parameters, 2 both ends of prompts and answers, and 3 all of them."
    )
    dump_requests_folder: Folder | None = option(None, "Write each ended request, whole, to JSON-lines files here.")
    dump_requests_threshold: Annotated[int, Meta(ge=1)] = option(1000, "The requests in each of those files.")
    crash_dump_folder: Folder | None = option(None, "When an engine is lost, write the open and recent requests here.")


@dataclass(frozen=True)
class MetricsOptions:
    bucket_time_to_first_token: tuple[float, ...] | None = option(None, "That histogram's bounds, in seconds.")
    bucket_inter_token_latency: tuple[float, ...] | None = option(None, "The same, for the time per token.")
    bucket_e2e_request_latency: tuple[float, ...] | None = option(None, "The same, for a whole request.")
    prompt_tokens_buckets: tuple[str, ...] | None = option(
        None,
        "Bounds for prompt lengths: `default`, `custom BOUND ...`, or `tse MIDDLE BASE COUNT` for powers around it.",
    )
    generation_tokens_buckets: tuple[str, ...] | None = option(None, "The same, for the lengths of answers.")

    def __post_init__(self) -> None:
        for name in vars(self):
            self.bounds(name)

    def bounds(self, name: str) -> tuple[float, ...] | None:
        """What the option `name` asks for, in order. None stands for the default ones."""
        value = getattr(self, name)
        if name.endswith("_buckets"):
            return bounds_by_rule(flag_of(name), value)
        return None if value is None else checked_bounds(flag_of(name), value)


@dataclass(frozen=True)
class TraceOptions:
    enable_trace: bool = option(False, "Send OpenTelemetry traces of requests.")
    otlp_traces_endpoint: str = option(
        "localhost:4317",
        "The collector: `HOST:PORT` for OTLP over gRPC, or a URL with a path, such as `/v1/traces`, for HTTP.",
    )
    max_traces_per_second: Annotated[float, Meta(ge=0, le=1_000_000)] = option(
        5.0, "Of requests with no `traceparent`. One that has it is traced if its caller sampled it."
    )

    def __post_init__(self) -> None:
        parts = _ENDPOINT.fullmatch(self.otlp_traces_endpoint)
        if parts is None or not 0 < int(parts["port"] or 1) <= 65535:  # the value stays unsaid: it may hold a password
            raise OptionError(
                "--otlp-traces-endpoint: expected HOST:PORT or a URL like http://HOST:PORT/v1/traces; credentials go "
                "in the variable OTEL_EXPORTER_OTLP_HEADERS"
            )
        for field in fields(self):
            if not self.enable_trace and getattr(self, field.name) != field.default:
                raise OptionError(f"{flag_of(field.name)} needs --enable-trace")

    @property
    def endpoint(self) -> str:
        """As a URL."""
        given = self.otlp_traces_endpoint
        return given if "://" in given else f"http://{given}"
