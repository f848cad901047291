"""What needs the administrator's consent, and what a pod gets with it."""

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve.errors import StartupError
from splitserve.launch import serve
from splitserve.options import ServeOptions, from_namespace
from splitserve_operator.manifests import KUEUE_GROUP, OPTIONAL_API_VERSIONS
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

ALL = Settings(allowed=("host-network", "rdma", "service-account=default/*", "gateway=gateways/public"))
GATEWAY = {"gatewayRef": {"name": "public", "namespace": "gateways"}}
PRIVILEGED = {
    "host-network": {"decode": {"pod": {"hostNetwork": True}}},
    "rdma": {"network": {"rdma": {"resource": "rdma/ib"}}},
    "service-account=default/admin": {"router": {"pod": {"serviceAccountName": "admin"}}},
    "gateway=gateways/public": {"network": GATEWAY},
}


def running(**sections):
    return SimulatedCluster(service_resource(**sections), settings=ALL).run_until_ready()


@pytest.mark.parametrize("privilege", PRIVILEGED)
def test_a_privilege_is_refused_by_name_unless_that_very_one_is_allowed(privilege):
    resource, others = service_resource(**PRIVILEGED[privilege]), (*PRIVILEGED.keys() - {privilege}, "gateway=other/*")
    with pytest.raises(InvalidResource, match=f"add {privilege} to"):
        checked_spec(resource, Settings(allowed=others))
    checked_spec(resource, Settings(allowed=(privilege,)))


def test_a_misspelt_privilege_is_refused():
    with pytest.raises(StartupError, match="'hostNetwork' is not one of host-network"):
        Settings(allowed=("hostNetwork",))


@pytest.mark.parametrize(
    "patch",
    [
        *(
            {field: True}
            for field in ("hostNetwork", "hostPID", "hostIPC", "hostUsers", "automountServiceAccountToken")
        ),
        {"serviceAccountName": "admin"},
        {"nodeName": "control-plane"},
        {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]},
        {"securityContext": {"runAsUser": 0}},
        {"securityContext": {"runAsNonRoot": False}},
        {"securityContext": None},
        {"ephemeralContainers": [{"name": "a"}]},
        {"initContainers": [{"name": "a", "securityContext": {"privileged": True}}]},
        {"containers": [{"name": "a", "ports": [{"containerPort": 22, "hostPort": 22}]}]},
        {"containers": [{"name": "splitserve", "args": []}]},
        {"containers": [{"name": "splitserve", "resources": {"limits": {"cpu": 1}}}]},
        {"containers": [{"name": "splitserve", "livenessProbe": {"httpGet": {"host": "example.com"}}}]},
        {"containers": [{"name": "a", "lifecycle": {"preStop": {"httpGet": {"host": "example.com"}}}}]},
        {"containers": {"name": "a"}},
        {"containers": ["a"]},
    ],
    ids=str,
)
def test_a_patch_is_no_way_around_the_allow_list(patch):
    with pytest.raises(InvalidResource, match=r"^spec\.decode\.pod\.patch\."):
        checked_spec(service_resource(decode={"pod": {"patch": patch}}), ALL)


def test_an_annotation_cannot_lift_apparmor():
    annotations = {"container.apparmor.security.beta.kubernetes.io/splitserve": "unconfined"}
    with pytest.raises(InvalidResource, match="confinement"):
        checked_spec(service_resource(router={"pod": {"annotations": annotations}}), ALL)


def test_isolation_opens_nothing_to_other_pods():
    (policy,) = running(network={"isolate": True}).of_kind("NetworkPolicy")
    assert policy["spec"]["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": {"splitserve.dev/service": "chat"}}}]}
    ]


def test_a_patch_merges_containers_by_name_and_confines_those_that_it_adds():
    containers = [{"name": "logs", "image": "shipper"}, {"name": "splitserve", "readinessProbe": {"periodSeconds": 9}}]
    (pod,) = running(decode={"pod": {"patch": {"priorityClassName": "high", "containers": containers}}}).pods("decode")
    own, added = pod["spec"]["containers"]
    assert (pod["spec"]["priorityClassName"], added["image"]) == ("high", "shipper")
    assert (own["readinessProbe"]["periodSeconds"], own["readinessProbe"]["httpGet"]["path"]) == (9, "/ready")
    assert added["securityContext"] == own["securityContext"]


def test_on_the_hosts_network_each_pod_has_ports_of_its_own_and_draws_again_if_one_is_taken():
    def ports_of(pod):
        container = pod["spec"]["containers"][0]
        options = from_namespace(ServeOptions, serve.build_parser().parse_args(container["args"][1:]))
        ports = [options.http.port, options.cluster.engine_port, options.handoff.disaggregation_bootstrap_port]
        assert [port["hostPort"] for port in container["ports"]] == ports
        assert pod["metadata"]["annotations"]["sglang.ai/bootstrap-port"] == str(ports[2])
        return ports

    cluster = running(prefill={"replicas": 3, "pod": {"hostNetwork": True}})
    before = {port for pod in cluster.pods("prefill") for port in ports_of(pod)}
    assert len(before) == 9
    pod = cluster.pods("prefill")[0]
    message = "0/1 nodes are available: 1 node(s) didn't have free ports for the requested pod ports."
    refusal = {
        "status": "False",
        "reason": "Unschedulable",
        "message": message,
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }
    pod["status"] = {"phase": "Pending", "conditions": [{"type": "PodScheduled"} | refusal]}
    after = {port for pod in cluster.run(0).pods("prefill") for port in ports_of(pod)}
    assert (len(after), before - after) == (9, set(ports_of(pod)))


def test_rdma_gives_workers_the_device_the_network_and_no_other_capability():
    cluster = SimulatedCluster(
        service_resource(network={"rdma": {"resource": "rdma/ib", "attachment": "ib-net", "required": True}}),
        settings=ALL,
    ).run(0)
    for pod in cluster.pods():
        container = pod["spec"]["containers"][0]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 1}
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
        assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "ib-net"
        assert "--disaggregation-transfer-backend=nixl" in container["args"]
    assert "rdma" not in str(cluster.of_kind("Deployment"))


def test_a_routers_own_account_may_watch_the_workers():
    cluster = running(router={"pod": {"serviceAccountName": "mesh"}})
    (binding,), (deployment,) = cluster.of_kind("RoleBinding"), cluster.of_kind("Deployment")
    assert binding["subjects"][0]["name"] == deployment["spec"]["template"]["spec"]["serviceAccountName"] == "mesh"


@pytest.mark.parametrize(
    ("sections", "kind", "api"),
    [
        ({"network": GATEWAY}, "HTTPRoute", OPTIONAL_API_VERSIONS["HTTPRoute"]),
        ({"monitoring": {"podMonitor": True}}, "PodMonitor", OPTIONAL_API_VERSIONS["PodMonitor"]),
        ({"scheduling": {"queue": "gpus"}}, None, KUEUE_GROUP),
    ],
)
def test_an_optional_api_is_used_once_it_is_installed_and_missed_by_name_until_then(sections, kind, api):
    cluster = SimulatedCluster(service_resource(**sections), settings=ALL)
    cluster.missing_apis = {api}
    assert api in cluster.run(60).condition("Stalled")["message"]
    assert (cluster.condition("Available")["status"], cluster.of_kind(kind)) == ("True", [])
    cluster.missing_apis = ()
    assert bool(cluster.run_until_ready().of_kind(kind)) == bool(kind)
    cluster.edit(service_resource())
    assert cluster.run_until_ready().of_kind(kind) == []
