"""The operator, the API server and a node go away, while one service has to keep answering."""

import json

import httpx
import pytest

from kube import (
    NOWHERE,
    SYSTEM,
    Namespace,
    condition,
    control_cluster,
    install_operator,
    label,
    metric,
    operator_log,
    run,
    uids,
    wait_for,
)
from service_resources import service_resource

pytestmark = pytest.mark.exclusive

ALL_KINDS = "ssvc,pdb,podsets,controllerrevisions,pods,deployments,services,configmaps,secrets,sa,roles,rolebindings"


@pytest.fixture(scope="module")
def service(namespace, tiny):
    """The router is on the first node, and decode prefers the last."""
    first, *_, last = namespace.nodes() * 2
    term = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [last]}]},
    }
    on_first = {"pod": {"nodeSelector": {"kubernetes.io/hostname": first}}}
    near_last = {"pod": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}}
    return tiny("tiny", router=on_first, prefill=on_first, decode=near_last)


@pytest.fixture(autouse=True)
def _healthy_service(namespace, service):
    namespace.wait_for_workers("tiny", 2)


def leader():
    return SYSTEM.get("lease", "splitserve-operator")["spec"].get("holderIdentity", "").rpartition("-")[0]


def test_a_service_at_rest_costs_no_writes(namespace):
    def snapshot():
        """The API server counts even a write that changes nothing."""
        num_writes = metric(
            namespace.kubectl("get", "--raw", "/metrics").stdout,
            "apiserver_request_total",
            lambda labels: (
                labels["verb"] == "APPLY"
                or (labels["group"] == "splitserve.dev" and labels["verb"] not in ("GET", "LIST", "WATCH"))
            ),
        )
        return num_writes, {each["metadata"]["uid"]: each["metadata"] for each in namespace.list(ALL_KINDS)}

    wait_for(
        "other tests' objects to go",
        lambda: len(namespace.kubectl("get", "podsets", "-A", "-oname").stdout.split()) == 2,
    )
    before, num_resyncs = snapshot(), operator_log().count("resync of")
    wait_for("two whole resyncs", lambda: operator_log().count("resync of") >= num_resyncs + 3)
    assert snapshot() == before
    assert before[0] > 0
    metadata = namespace.get("ssvc", "tiny")["metadata"]
    assert "finalizers" not in metadata
    assert list(metadata["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]


def test_the_leader_counts_its_services_and_its_requests():
    with SYSTEM.forward(leader(), 8081) as url:
        text = httpx.get(f"{url}/metrics", timeout=60).text
    assert metric(text, "splitserve_operator_leader") == 1
    assert (
        metric(text, "splitserve_operator_services")
        == metric(text, "splitserve_operator_services", lambda labels: labels["state"] == "Ready")
        == 1
    )
    assert metric(text, "splitserve_operator_api_requests_total", lambda labels: labels["code"] == "201") > 0


def test_an_edit_waits_while_the_service_is_paused_and_the_standby_operator_applies_it(namespace):
    def patch(**spec):
        namespace.kubectl("patch", "ssvc", "tiny", "--type=merge", "-p", json.dumps({"spec": spec}))

    pods = namespace.pods("tiny")
    patch(paused=True, network={"isolate": True})
    namespace.wait_for_condition("tiny", "Reconciling", "Paused")
    assert not namespace.list("networkpolicies")
    operators = {pod["metadata"]["name"] for pod in SYSTEM.list("pods") if "deletionTimestamp" not in pod["metadata"]}
    assert (len(operators), leader() in operators) == (2, True)
    SYSTEM.kubectl("delete", "pod", leader(), "--wait=false")
    patch(paused=False)
    wait_for("the policy", lambda: namespace.list("networkpolicies"))
    patch(network=None)
    wait_for("the policy to go", lambda: not namespace.list("networkpolicies"))
    assert uids(namespace.wait_for_workers("tiny", 2)) == uids(pods)
    SYSTEM.kubectl("rollout", "status", "deployment/splitserve-operator")


def test_a_rollout_finishes_though_the_operator_is_stopped_at_each_step(namespace, service):
    def progress():
        pods = namespace.pods("tiny")
        ready = [pod for pod in pods if condition(pod, "Ready")]
        assert {label(pod, "role") for pod in ready} == {"prefill", "decode"}
        return uids(pods), uids(ready), namespace.get("ssvc", "tiny")["status"]["revisions"]

    def roll(max_running):
        old, seen = uids(namespace.pods("tiny")), progress()
        service.apply(runtime={"options": {"max-running-requests": max_running}})
        while seen[0] & old:
            seen = wait_for("a step", lambda: (now := progress()) != seen and now)  # noqa: B023
            victims.add(victim := wait_for("a leader", lambda: (name := leader()) not in {"", *victims} and name))
            SYSTEM.kubectl("delete", "pod", victim, "--wait=false")
        namespace.wait_for_workers("tiny", 2, other_than=old)

    victims = set()
    with service.traffic():
        while len(victims) < 3:  # a new leader can take several steps before this test sees the first
            roll(64 + len(victims))
    SYSTEM.kubectl("rollout", "status", "deployment/splitserve-operator")


def test_a_restart_of_the_api_server_costs_no_request_and_no_pod(namespace, service):
    pods = namespace.pods("tiny", "prefill,decode,router")
    with service.traffic(url=f"http://{namespace.get('service', 'tiny')['spec']['clusterIP']}"):
        control_cluster("restart-api")
        wait_for("the API server", lambda: namespace.kubectl("get", "--raw", "/readyz", check=False).returncode == 0)
    namespace.kubectl("patch", "ssvc", "tiny", "--type=merge", "-p", '{"spec": {"network": {"isolate": true}}}')
    wait_for("the edit", lambda: namespace.list("networkpolicies"))
    assert uids(namespace.pods("tiny", "prefill,decode,router")) == uids(pods)
    service.reconnect()


def test_a_frozen_nodes_stream_resumes_and_its_pod_is_replaced_and_stays_out_after_the_thaw(namespace, service):
    (pod,) = namespace.pods("tiny", "decode")
    node = pod["spec"]["nodeName"]
    if len(namespace.nodes()) < 2:
        pytest.skip("needs two nodes")
    assert node == namespace.nodes()[-1]
    try:
        with service.stream_held_on(pod):
            control_cluster("freeze", node)
        with service.traffic():
            namespace.wait_for_workers("tiny", 2, other_than=uids([pod]))
    finally:
        control_cluster("thaw", node)

    def has_gone():
        rows = httpx.get(f"{service.url}/workers", timeout=60).json()["workers"]
        assert not any(f"//{pod['status']['podIP']}:" in row["url"] and row["state"] == "ready" for row in rows)
        return not uids([pod]) & uids(namespace.list("pods"))

    with service.traffic():
        wait_for("the thawed pod to go", has_gone)
    SYSTEM.kubectl("rollout", "status", "deployment/splitserve-operator")


def test_an_operator_that_renders_pods_differently_takes_over_and_restarts_no_worker(namespace, service):
    pods, holder = namespace.pods("tiny"), SYSTEM.get("lease", "splitserve-operator")["spec"]["holderIdentity"]
    old_operators = uids(SYSTEM.list("pods"))
    try:
        install_operator("runtime.accelerator=gpu")
        wait_for("the old operator to go", lambda: not uids(SYSTEM.list("pods")) & old_operators)
        wait_for("a whole resync", lambda: operator_log().count("resync of") >= 2)
        assert SYSTEM.get("lease", "splitserve-operator")["spec"]["holderIdentity"] != holder
        assert uids(namespace.pods("tiny")) == uids(pods)
        service.check_answer()
    finally:
        install_operator()


def test_an_operator_for_one_namespace_has_no_right_in_another_and_leaves_it_alone(namespace):
    other, old_operators = Namespace.create(f"{namespace.name}-other"), uids(SYSTEM.list("pods"))
    try:
        install_operator(f"namespaces={{{namespace.name}}}")
        wait_for("the old operator to go", lambda: not uids(SYSTEM.list("pods")) & old_operators)
        for each in (other, namespace):
            each.apply(
                service_resource(
                    "later", model={"uri": "pvc://weights/tiny"}, prefill=None, decode=NOWHERE, router=NOWHERE
                )
            )
        wait_for("the watched one's pod", lambda: namespace.pods("later"))
        assert other.get("ssvc", "later")["status"] == {"observedGeneration": -1}
        account = f"--as=system:serviceaccount:{SYSTEM.name}:splitserve-operator"
        assert [
            each.kubectl("auth", "can-i", "get", "secrets", account, check=False).stdout for each in (namespace, other)
        ] == ["yes\n", "no\n"]
        assert "Traceback" not in operator_log()
    finally:
        namespace.kubectl("delete", "ssvc", "later")
        other.delete()
        install_operator()


def test_while_the_operator_is_down_the_service_answers_and_deleting_it_leaves_nothing(namespace, service):
    SYSTEM.kubectl("scale", "deployment/splitserve-operator", "--replicas=0")
    try:
        wait_for("the operator to stop", lambda: not SYSTEM.list("pods"))
        service.check_answer()
        kinds = ",".join(run("kubectl", "api-resources", "--namespaced", "--verbs=list", "-oname").stdout.split())
        assert len(namespace.list(kinds, "splitserve.dev/service=tiny")) > 10
        namespace.kubectl("delete", "ssvc", "tiny")
        wait_for("everything to go", lambda: not namespace.list(kinds, "splitserve.dev/service=tiny"))
    finally:
        SYSTEM.kubectl("scale", "deployment/splitserve-operator", "--replicas=2")
