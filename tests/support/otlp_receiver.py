"""A collector on loopback, for OTLP over gRPC and over HTTP. It reads spans with the protocol's own definitions."""

import http.server
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from servers import wait_until

PARENT_ID = "00f067aa0ba902b7"


def caller(flags="01"):
    """A new trace's id, and the headers that continue it."""
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}", "tracestate": "shop=7"}


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    trace_state: str
    began_s: float
    ended_s: float
    attributes: dict
    resource: dict
    error: str | None
    protocol: str


class OtlpReceiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._http_handler())
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}/v1/traces"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def flags(self):
        """For a server that traces only the requests of a `caller`."""
        return "--enable-trace", "--otlp-traces-endpoint", self.http_endpoint, "--max-traces-per-second", 0

    def trace(self, trace_id):
        """Its root, which is sent last, and the other spans in the order of their beginnings."""

        def spans():
            return [span for span in self.spans if span.trace_id == trace_id]

        root = wait_until(lambda: next((each for each in spans() if "http.route" in each.attributes), None), "a trace")
        return root, sorted((span for span in spans() if span is not root), key=lambda span: span.began_s)

    def Export(self, request, context):
        self._take(request, "grpc")
        return trace_service_pb2.ExportTraceServiceResponse()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def _take(self, request, protocol):
        self.spans += [
            Span(
                span.name,
                *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
                span.trace_state,
                span.start_time_unix_nano / 1e9,
                span.end_time_unix_nano / 1e9,
                _attributes(span),
                _attributes(of_resource.resource),
                span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                protocol,
            )
            for of_resource in request.resource_spans
            for of_scope in of_resource.scope_spans
            for span in of_scope.spans
        ]

    def _http_handler(receiver):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
                receiver._take(trace_service_pb2.ExportTraceServiceRequest.FromString(body), "http")
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        return Handler


def _attributes(owner):
    return {each.key: _value(each.value) for each in owner.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
