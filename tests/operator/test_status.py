import math

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster
from splitserve_operator.planning.observed import Observed, Refused
from splitserve_operator.planning.plan import plan

FAILURE = {"exitCode": 1, "message": "loading...\nsplitserve serve: acme/chat is not on the hub\n"}


def states(cluster):
    return {each["type"]: each["status"] for each in cluster.resource["status"]["conditions"]}


def with_decode_container(**status):
    cluster = SimulatedCluster(service_resource(prefill=None)).run_until_ready()
    container = {"name": "splitserve", "image": "acme/runtime:1"} | status
    cluster.pods()[0]["status"] = {"phase": "Running", "containerStatuses": [container]}
    cluster.settle(cluster.now)
    return cluster


def test_a_new_service_is_reconciling_and_then_ready():
    cluster = SimulatedCluster(service_resource(decode={"replicas": 2})).run(5)
    assert states(cluster) == {"Available": "False", "Ready": "False", "Reconciling": "True"}
    status = cluster.run_until_ready().resource["status"]
    assert states(cluster) == {"Available": "True", "Ready": "True"}
    assert status["url"] == "http://chat.default.svc"
    assert status["decode"] == {"replicas": 2, "readyReplicas": 2, "updatedReplicas": 2, "summary": "2/2"}


def test_the_first_status_of_a_new_generation_is_not_ready():
    cluster = SimulatedCluster(service_resource()).run_until_ready()
    cluster.edit(service_resource(router={"replicas": 2}))
    for _ in range(2):
        cluster.step(cluster.now)
        assert cluster.resource["status"]["observedGeneration"] == 2
        assert states(cluster) == {"Available": "True", "Ready": "False", "Reconciling": "True"}


def test_a_service_scaled_to_zero_is_ready_but_not_available():
    cluster = SimulatedCluster(service_resource(prefill=None, decode={"replicas": 0})).run(0)
    assert states(cluster) == {"Available": "False", "Ready": "True"}


def test_one_crash_is_named_at_once_but_does_not_stall():
    cluster = with_decode_container(state={"running": {}}, lastState={"terminated": FAILURE}, restartCount=1)
    assert states(cluster) == {"Available": "False", "Ready": "False", "Reconciling": "True"}
    assert cluster.condition("Ready")["message"].endswith("code 1: splitserve serve: acme/chat is not on the hub")


@pytest.mark.parametrize(
    ("container", "reason", "words"),
    [
        ({"state": {"terminated": FAILURE}, "restartCount": 1}, "Crashed", "acme/chat is not on the hub"),
        ({"state": {"running": {}}, "lastState": {"terminated": FAILURE}, "restartCount": 2}, "Crashed", "code 1"),
        (
            {"state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, "restartCount": 3},
            "OutOfMemory",
            "limits.memory",
        ),
        ({"state": {"waiting": {"reason": "ErrImagePull", "message": "denied"}}}, "ImagePullFailed", "acme/runtime:1"),
        (
            {"state": {"waiting": {"reason": "CreateContainerConfigError", "message": 'secret "x" not found'}}},
            "ContainerNotStarted",
            'secret "x" not found',
        ),
    ],
)
def test_a_pod_that_keeps_failing_stalls_the_service_with_its_cause(container, reason, words):
    cluster = with_decode_container(**container)
    assert states(cluster) == {"Available": "False", "Ready": "False", "Stalled": "True"}
    assert cluster.condition("Stalled")["reason"] == reason
    assert words in cluster.condition("Stalled")["message"]


def test_an_unschedulable_pod_stalls_after_half_a_minute_and_recovers():
    cluster = SimulatedCluster(service_resource(), num_gpus=1).run(30)
    assert cluster.condition("Reconciling")["reason"] == "Unschedulable"
    assert cluster.run(10).condition("Stalled")["message"].endswith("1 Insufficient nvidia.com/gpu.")
    cluster.num_gpus = 2
    assert states(cluster.run_until_ready()) == {"Available": "True", "Ready": "True"}


def test_a_mount_that_failed_is_forgotten_once_the_image_is_being_pulled():
    cluster = SimulatedCluster(service_resource(prefill=None), load_s=math.inf).run(5)
    cluster.record_event(cluster.pods()[0], "FailedMount", 'secret "keys" not found')
    assert cluster.run(60).condition("Stalled")["message"].endswith('secret "keys" not found')
    cluster.record_event(cluster.pods()[0], "Pulling", "Pulling image")
    assert cluster.run(60).condition("Reconciling")["reason"] == "Starting"


def test_what_the_api_server_refused_stalls_the_service():
    cluster = SimulatedCluster(service_resource())
    observed = Observed([], cluster.now, b"", refused=[Refused({"kind": "Secret"}, "exceeded quota")])
    status = plan(cluster.resource, observed, cluster.settings).status
    assert [(each["type"], each["message"]) for each in status["conditions"][2:]] == [("Stalled", "exceeded quota")]
