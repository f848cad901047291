"""Writes an ended call as OpenTelemetry spans, which a thread sends over OTLP. They hold no prompt and no answer."""

import os
import socket
import threading
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec.structs import asdict
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import RequestError
from splitserve.frontend.stages import MAX_TRACED_ANSWERS, Stage, stages_of
from splitserve.routing.link import EngineLink
from splitserve.version import __version__

CLOSE_TIMEOUT_S = 5.0

Attributes = dict[str, str | int | list[str]]


class SpanWriter:
    def __init__(self, endpoint: str, engine_type: str) -> None:
        own = {
            "service.name": "splitserve",
            "service.version": __version__,
            "service.instance.id": f"{socket.gethostname()}-{os.getpid()}",
            "splitserve.engine_type": engine_type,
        }
        resource = Resource.create(own).merge(OTELResourceDetector().detect())  # the environment's names win
        # Not the global provider, or FastAPI and other libraries would add spans for every request.
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("splitserve", __version__)

    def write(
        self,
        method: str,
        path: str,
        carrier: Mapping[str, str],
        began_at: float,
        call: Call | None,
        failure: Exception | None,
    ) -> None:
        """`call` is None if it never started."""
        epoch_ns = time.time_ns() - time.monotonic_ns()
        attributes: Attributes = {"http.request.method": method, "http.route": path}
        answers = call.answers if call else []
        if call and answers:
            attributes |= _call_attributes(call)
        caller = TraceContextTextMapPropagator().extract(carrier, Context())
        root = self._tracer.start_span(
            f"{method} {path}", caller, SpanKind.SERVER, attributes, start_time=_ns(epoch_ns, began_at)
        )
        _note_failure(root, failure or next(filter(None, (answer.error for answer in answers)), None))
        if len(answers) == 1:
            self._write_stages(root, answers[0], epoch_ns)
        else:
            for answer in answers[:MAX_TRACED_ANSWERS]:
                self._write_answer(root, answer, epoch_ns)
        root.end(_ns(epoch_ns, time.monotonic()))

    def close(self) -> None:
        """A collector that is down must not hold up the exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(CLOSE_TIMEOUT_S)

    def _write_answer(self, root: Span, answer: Answer, epoch_ns: int) -> None:
        span = self._begin(root, "answer", {"gen_ai.response.id": answer.rid}, _ns(epoch_ns, answer.arrived_at))
        self._write_stages(span, answer, epoch_ns)
        span.end(_ns(epoch_ns, answer.read_at if answer.finish else time.monotonic()))

    def _write_stages(self, parent: Span, answer: Answer, epoch_ns: int) -> None:
        for stage in stages_of(answer):
            span = self._begin(parent, stage.name, _stage_attributes(stage), _ns(epoch_ns, stage.began_at))
            span.end(_ns(epoch_ns, stage.ended_at))

    def _begin(self, parent: Span, name: str, attributes: Attributes, start_ns: int) -> Span:
        return self._tracer.start_span(name, set_span_in_context(parent), attributes=attributes, start_time=start_ns)


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    if url.path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=url.scheme == "http")


def _ns(epoch_ns: int, monotonic_s: float) -> int:
    return epoch_ns + int(monotonic_s * 1e9)


def _note_failure(span: Span, failure: Exception | None) -> None:
    """A client's mistake is no error of a server's span, and its message may quote the client."""
    if failure is None:
        return
    is_known = isinstance(failure, RequestError)
    status_code = failure.status_code if isinstance(failure, RequestError) else 500
    span.set_attribute("error.type", str(status_code))
    if status_code >= 500:
        span.set_status(StatusCode.ERROR, str(failure) if is_known else type(failure).__name__)


def _call_attributes(call: Call) -> Attributes:
    query = call.answers[0].query
    reasons = (answer.finish.reason if answer.finish else "abort" for answer in call.answers[:MAX_TRACED_ANSWERS])
    return {
        "gen_ai.response.id": query.batch_rid or query.rid,
        "gen_ai.response.model": call.model_name,
        "gen_ai.response.finish_reasons": list(reasons),
        "gen_ai.usage.input_tokens": call.num_prompt_tokens,
        "gen_ai.usage.output_tokens": sum(answer.num_tokens for answer in call.answers),
    }


def _stage_attributes(stage: Stage) -> Attributes:
    attributes = _engine_attributes("splitserve.engine", stage.engine)
    attributes |= _engine_attributes("splitserve.source", stage.source)
    if stage.num_tokens is not None:
        attributes["splitserve.tokens"] = stage.num_tokens
    if stage.cached_tokens is not None:
        counts = asdict(stage.cached_tokens).items()
        attributes |= {f"splitserve.cached_tokens.{source}": count for source, count in counts if count}
    if stage.cause:
        attributes["splitserve.cause"] = stage.cause
    return attributes


def _engine_attributes(prefix: str, link: EngineLink | None) -> Attributes:
    if link is None:
        return {}
    attributes: Attributes = {f"{prefix}.role": link.info.role, f"{prefix}.dp_rank": link.info.dp_rank}
    return attributes | {f"{prefix}.revision": link.revision} if link.revision else attributes
