"""The operator's own Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram, start_http_server

from splitserve.errors import StartupError

IS_LEADER = Gauge("splitserve_operator_leader", "1 while this replica holds the Lease.")
SERVICES = Gauge("splitserve_operator_services", "Services, as the leader last saw them.", ["state"])
QUEUE_LENGTH = Gauge("splitserve_operator_queue_length", "Services that wait for a look.")
RECONCILE_SECONDS = Histogram("splitserve_operator_reconcile_seconds", "How long a look at one service takes.")
RECONCILE_ERRORS = Counter("splitserve_operator_reconcile_errors", "Looks that failed, and will be repeated.")
API_REQUESTS = Counter(
    "splitserve_operator_api_requests",
    "Requests to the API server, apart from watches.",
    ["method", "resource", "code"],
)


def serve(port: int) -> None:
    try:
        start_http_server(port)
    except OSError as error:
        raise StartupError(f"--metrics-port: cannot listen on {port}: {error.strerror}") from None
