import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve.errors import OptionError
from splitserve.launch import router, serve
from splitserve.options import RouterOptions, ServeOptions, from_mapping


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
