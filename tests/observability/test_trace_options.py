from types import SimpleNamespace

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve.errors import OptionError
from splitserve.frontend import spans, tracing
from splitserve.launch import router, serve
from splitserve.options import RouterOptions, ServeOptions, TraceOptions, from_mapping


def test_a_resource_gives_tracing_to_its_routers_and_the_log_format_to_all():
    options = {"enable-trace": True, "otlp-traces-endpoint": "collector:4317", "log-requests-format": "json"}
    cluster = SimulatedCluster(service_resource(runtime={"options": options}))
    cluster.run(0)
    _, values = serve.build_parser().read(cluster.pods()[0]["spec"]["containers"][0]["args"][1:])
    worker = from_mapping(ServeOptions, values)
    assert (worker.log.log_format, worker.trace.enable_trace) == ("json", False)
    (deployment,) = cluster.of_kind("Deployment")
    _, values = router.build_parser().read(deployment["spec"]["template"]["spec"]["containers"][0]["args"][1:])
    routing = from_mapping(RouterOptions, values)
    assert (routing.log.log_format, routing.trace.endpoint) == ("json", "http://collector:4317")


@pytest.mark.parametrize("endpoint", ["", "a b", "ftp://a", "a:0", "a:99999", "http://me:sesame@a/v1/traces"])
def test_a_bad_endpoint_is_refused_and_not_repeated(endpoint):
    with pytest.raises(OptionError, match="--otlp-traces-endpoint: expected HOST:PORT") as refusal:
        from_mapping(RouterOptions, {"enable_trace": True, "otlp_traces_endpoint": endpoint})
    assert "sesame" not in str(refusal.value)


def test_a_flag_of_tracing_is_refused_without_tracing():
    with pytest.raises(OptionError, match="--otlp-traces-endpoint needs --enable-trace"):
        from_mapping(RouterOptions, {"otlp_traces_endpoint": "collector:4317"})


@pytest.mark.parametrize(("num_prompts", "n", "num_traces"), [(1, 1, 505), (2, 2, 126), (1000, 1, 32)])
def test_the_default_rate_counts_each_answer_that_gets_spans(num_prompts, n, num_traces, monkeypatch):
    """Calls come for 100 s, which earn 500 answers besides the first 5."""
    clock, opening = SimpleNamespace(monotonic=lambda: 0), object()
    monkeypatch.setattr(tracing, "time", clock)
    monkeypatch.setattr(spans, "SpanWriter", lambda *_: object())
    tracer = tracing.Tracer(TraceOptions(enable_trace=True), "router")
    queries, traced = [SimpleNamespace(sampling=SimpleNamespace(n=n))] * num_prompts, 0
    for tick in range(6401):
        clock.monotonic = lambda tick=tick: tick / 64
        traced += tracer.follow(opening, queries, "POST", "/", []) is not opening
    assert traced == pytest.approx(num_traces, abs=1)
