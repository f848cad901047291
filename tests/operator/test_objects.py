import copy

import msgspec
import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, revision_of
from splitserve.launch import router, serve
from splitserve.options import RouterOptions, ServeOptions, from_namespace
from splitserve.protocol.service import ServiceState
from splitserve.routing.kubernetes import service_state
from splitserve_operator.planning.actions import Apply
from splitserve_operator.settings import Settings


def created(**sections):
    return SimulatedCluster(service_resource(**sections), settings=Settings(allowed_host_paths=("/models",))).run(0)


def container(pod):
    return pod["spec"]["containers"][0]


def served_with(pod):
    """The options that the real `serve` reads from the pod's arguments."""
    command, *argv = container(pod)["args"]
    assert command == "serve"
    return from_namespace(ServeOptions, serve.build_parser().parse_args(argv))


def test_each_worker_is_told_its_role_rank_ports_and_secrets():
    for pod in (pods := created(prefill={"replicas": 2}).pods()):
        options, labels = served_with(pod), pod["metadata"]["labels"]
        ports = {port["name"]: port["containerPort"] for port in container(pod)["ports"]}
        assert options.handoff.role == labels["splitserve.dev/role"]
        assert options.cluster.replica_slot == int(labels["splitserve.dev/dp-rank"])
        assert (options.http.port, options.cluster.engine_port) == (ports["http"], ports["engine"])
        assert options.cluster.cluster_secret_file
        assert options.http.api_key_file
        if options.handoff.role == "prefill":
            assert pod["metadata"]["annotations"]["sglang.ai/bootstrap-port"] == str(ports["bootstrap"])
            assert options.handoff.disaggregation_bootstrap_port == ports["bootstrap"]
        else:
            assert options.handoff.move_port == ports["move"]
    assert len(pods) == 3


def test_a_roles_options_win_over_the_shared_ones_in_any_spelling():
    shared = {"page_size": 32, "disable-radix-cache": True, "cuda-graph-bs": [1, 2], "drain-timeout": 30}
    cluster = created(runtime={"options": shared}, decode={"options": {"page-size": 64, "disable_radix_cache": False}})
    prefill, decode = (served_with(cluster.pods(role)[0]) for role in ("prefill", "decode"))
    assert (prefill.runner.page_size, prefill.scheduler.disable_radix_cache) == (32, True)
    assert (decode.runner.page_size, decode.scheduler.disable_radix_cache) == (64, False)
    assert decode.runner.cuda_graph_bs == (1, 2)
    assert cluster.pods()[0]["spec"]["terminationGracePeriodSeconds"] == 45


@pytest.mark.parametrize(
    ("uri", "model_path", "served_name", "volume"),
    [
        ("hf://acme/chat-7b", "acme/chat-7b", "acme/chat-7b", None),
        ("pvc://store/a/b", "/model/a/b", "chat", {"persistentVolumeClaim": {"claimName": "store", "readOnly": True}}),
        ("pvc://store", "/model", "chat", {"persistentVolumeClaim": {"claimName": "store", "readOnly": True}}),
        ("file:///models/a b", "/model", "chat", {"hostPath": {"path": "/models/a b", "type": "Directory"}}),
    ],
)
def test_the_uri_decides_the_path_the_name_and_the_volume(uri, model_path, served_name, volume):
    pod = created(model={"uri": uri}).pods()[0]
    options = served_with(pod)
    assert (options.model.model_path, options.frontend.served_model_name) == (model_path, served_name)
    assert {each.pop("name"): each for each in pod["spec"]["volumes"]}.get("model") == volume


def test_a_name_that_looks_like_a_variable_is_escaped_from_the_kubelet():
    pod = created(model={"uri": "hf://a/b", "name": "$(HF_TOKEN)"}).pods()[0]
    assert "--served-model-name=$$(HF_TOKEN)" in container(pod)["args"]


@pytest.mark.parametrize(
    ("accelerator", "device", "limits"), [("gpu", "cuda", {"nvidia.com/gpu": 1}), ("cpu", "cpu", {})]
)
def test_the_accelerator_decides_the_device_and_the_gpu_request(accelerator, device, limits):
    pod = created(runtime={"accelerator": accelerator}, decode={"pod": {"resources": {"limits": {"cpu": 2}}}}).pods(
        "decode"
    )[0]
    assert served_with(pod).runner.device == device
    assert container(pod)["resources"] == {"limits": limits | {"cpu": 2}}


@pytest.mark.parametrize(
    ("accelerator", "resources", "requests"),
    [
        ("gpu", {}, {"cpu": "2"}),
        ("cpu", {}, {"cpu": "100m"}),
        ("gpu", {"limits": {"memory": "9Gi"}}, {"cpu": "2"}),
        ("gpu", {"requests": {"cpu": "0.5"}}, {"cpu": "0.5"}),
    ],
)
def test_a_worker_always_has_a_share_of_the_cpu(accelerator, resources, requests):
    decode = {"parallelism": {"tensor": 2}, "pod": {"resources": resources}}
    (pod,) = created(runtime={"accelerator": accelerator}, decode=decode).pods("decode")
    assert container(pod)["resources"]["requests"] == requests


def test_a_pod_section_replaces_variables_and_volumes_by_name():
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": "shared"}}
    threads = {"name": "OMP_NUM_THREADS", "value": "3"}
    (pod,) = created(decode={"pod": {"env": [threads], "volumes": [cache], "labels": {"team": "a"}}}).pods("decode")
    assert [each for each in container(pod)["env"] if each["name"] == "OMP_NUM_THREADS"] == [threads]
    assert [each for each in pod["spec"]["volumes"] if each["name"] == "cache"] == [cache]
    assert pod["metadata"]["labels"]["team"] == "a"


@pytest.mark.parametrize(("name", "group"), [("cache", 65532), ("shared-weights", None)])
def test_a_claim_is_handed_to_the_pods_group_only_when_the_pod_must_write_to_it(name, group):
    volume = {"name": name, "persistentVolumeClaim": {"claimName": "disk"}}
    (pod,) = created(decode={"pod": {"volumes": [volume]}}).pods("decode")
    assert pod["spec"]["securityContext"].get("fsGroup") == group


def test_the_router_is_told_where_to_look_and_finds_the_running_workers_there():
    cluster = created(decode={"replicas": 3})
    (deployment,), (config_map,) = cluster.of_kind("Deployment"), cluster.of_kind("ConfigMap")
    flags = router.build_parser().parse_args(container(deployment["spec"]["template"])["args"][1:])
    assert (flags.kubernetes_namespace, flags.kubernetes_service) == ("default", config_map["metadata"]["name"])

    running, draining, evicted, _pending = pods = cluster.pods()
    running["status"] = {"phase": "Running", "podIP": "fd00::1"}
    draining["status"] = {"phase": "Running", "podIP": "10.0.0.2"}
    draining["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    evicted["status"] = {"phase": "Failed", "podIP": "10.0.0.3"}
    expected = {
        "served_model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "workers": [
            {"url": "http://10.0.0.2:30000", "terminating": True, "revision": revision_of(draining)},
            {"url": "http://[fd00::1]:30000", "revision": revision_of(running)},
        ],
        "trial": {"untested": sorted(set(map(revision_of, pods)))},
    }
    assert service_state(config_map, pods) == msgspec.convert(expected, ServiceState)


def test_what_the_api_server_adds_or_respells_is_not_drift_but_an_edit_is():
    cluster = created(router={"pod": {"resources": {"limits": {"cpu": "0.5", "memory": "1024Mi"}}}})
    (deployment,) = cluster.of_kind("Deployment")
    stored = container(deployment["spec"]["template"])
    stored["resources"]["limits"] = {"cpu": "500m", "memory": "1Gi"}
    stored["imagePullPolicy"] = "IfNotPresent"
    stored["volumeMounts"] = [{key: value for key, value in each.items() if value} for each in stored["volumeMounts"]]
    assert cluster.step(cluster.now) == []

    wanted = copy.copy(stored["args"])
    stored["args"].append("--log-level=debug")
    (action,) = cluster.step(cluster.now)
    assert isinstance(action, Apply)
    assert container(action.manifest["spec"]["template"])["args"] == wanted


def test_the_routers_settings_reach_it_and_no_worker():
    settings = {"policy": "round-robin", "minRemotePrefillTokens": 0}
    cluster = created(router=settings, runtime={"options": {"sse-keep-alive-interval": 15}})
    (deployment,) = cluster.of_kind("Deployment")
    flags = router.build_parser().parse_args(container(deployment["spec"]["template"])["args"][1:])
    options = from_namespace(RouterOptions, flags)
    assert (options.routing.policy, options.routing.min_remote_prefill_tokens) == ("round-robin", 0)
    assert options.http.sse_keep_alive_interval == 15
    assert [container(pod)["args"] for pod in cluster.pods()] == [container(pod)["args"] for pod in created().pods()]


def test_a_field_that_leaves_the_spec_leaves_the_router():
    cluster = created(router={"pod": {"nodeSelector": {"pool": "small"}}})
    cluster.edit(service_resource())
    assert "nodeSelector" not in cluster.run(0).of_kind("Deployment")[0]["spec"]["template"]["spec"]


def test_revision_hashes_never_change_between_releases():
    """A new hash for the same spec would restart every worker when the operator is upgraded."""
    assert created().names() == ["chat-decode-0ae30343-0-1", "chat-prefill-e2326115-0-1"]
