"""What is written for other projects' controllers, against those projects' schemas."""

from pathlib import Path

import pytest
import yaml

from foreign_schemas import mistakes
from splitserve_operator.local.render import render
from splitserve_operator.resource.files import read_services
from splitserve_operator.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "examples"
SETTINGS = Settings(allowed=("rdma", "gateway=*/*"))


def rendered(example, **sections):
    (resource,) = read_services(str(EXAMPLES / example), SETTINGS)
    resource["spec"] |= sections
    return list(yaml.safe_load_all(render([resource], SETTINGS)))


@pytest.mark.parametrize("router", [{}, {"tlsSecretRef": {"name": "tls"}}], ids=["http", "https"])
def test_the_route_and_the_monitors_fit_their_schemas_and_find_their_targets(router):
    objects = rendered("gpu-fleet.yaml", router=router)
    route, workers, routers = (each for each in objects if each["kind"] in ("HTTPRoute", "PodMonitor"))
    assert [mistakes(each) for each in (route, workers, routers)] == [[]] * 3

    service, deployment, pod = map({each["kind"]: each for each in objects}.get, ("Service", "Deployment", "Pod"))
    assert route["spec"]["rules"][0]["backendRefs"] == [{"name": "llama", "port": service["spec"]["ports"][0]["port"]}]
    for monitor, target in ((workers, pod), (routers, deployment["spec"]["template"])):
        assert monitor["spec"]["selector"]["matchLabels"].items() <= target["metadata"]["labels"].items()
        ports = {port["name"] for port in target["spec"]["containers"][0]["ports"]}
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


@pytest.mark.parametrize("example", ["argocd/application.yaml", "flux/services.yaml", "keda/scaledobject.yaml"])
def test_the_example_fits_its_schema_and_would_not_with_a_stray_field(example):
    for manifest in yaml.safe_load_all((EXAMPLES / example).read_text()):
        assert mistakes(manifest) == []
        assert mistakes(manifest | {"spec": manifest["spec"] | {"stray": 1}})


@pytest.mark.parametrize("example", ["keda/scaledobject.yaml", "keda/hpa.yaml"])
def test_the_autoscaler_names_a_pod_set_of_the_service(example):
    names = [
        {"apiVersion": each["apiVersion"], "kind": each["kind"], "name": each["metadata"]["name"]}
        for each in rendered("keda/service.yaml")
    ]
    assert yaml.safe_load((EXAMPLES / example).read_text())["spec"]["scaleTargetRef"] in names
