"""Idling, the built-in autoscaler, and Kubernetes' own."""

import httpx
import yaml

from kube import NOWHERE, ROOT, condition, wait_for
from service_resources import service_resource


def test_an_idle_service_lists_its_model_and_one_request_wakes_both_roles(namespace, tiny):
    service = tiny("sleepy", idle={"after": "5s"})
    resource = namespace.wait_for_condition("sleepy", "Ready", "Idle")
    assert condition(resource, "Available")
    wait_for(
        "the workers to go", lambda: not namespace.list("pods", "splitserve.dev/service=sleepy,splitserve.dev/slot")
    )
    assert [each["id"] for each in httpx.get(f"{service.url}/v1/models", timeout=60).json()["data"]] == ["sleepy"]
    with service.traffic() as answers:
        wait_for("KV from the prefill worker", lambda: answers[-1]["cached_tokens_details"]["peer"])
    assert (
        condition(namespace.get("ssvc", "sleepy"), "Ready")["lastTransitionTime"]
        == condition(resource, "Ready")["lastTransitionTime"]
    )
    service.delete()


def test_decode_scales_out_while_requests_wait_and_in_once_they_have_gone(namespace, tiny):
    def count():
        return namespace.get("podset", "elastic-decode")["spec"]["replicas"]

    scaling = {"max": 2, "kvUsage": 0.001, "scaleInAfter": "10s"}
    service = tiny("elastic", prefill=None, decode={"autoscaling": scaling})
    (pod,) = namespace.wait_for_workers("elastic", 1)
    with service.stream_held_on(pod) as go_on:
        wait_for("a second worker", lambda: count() == 2)
        assert condition(namespace.get("ssvc", "elastic"), "Ready")
        go_on()
    wait_for("it to go", lambda: count() == 1)
    service.delete()


def test_an_hpa_drives_a_pod_set(namespace):
    """It has no metrics here, but it reads and writes /scale to keep to its minimum."""
    decode = NOWHERE | {"autoscaling": {"external": True}}
    namespace.apply(
        service_resource("driven", model={"uri": "pvc://weights/tiny"}, prefill=None, decode=decode, router=NOWHERE)
    )
    hpa = yaml.safe_load((ROOT / "examples/keda/hpa.yaml").read_text())
    hpa["spec"]["scaleTargetRef"]["name"], hpa["spec"]["minReplicas"] = "driven-decode", 3
    namespace.apply(hpa)
    wait_for("three pods", lambda: len(namespace.pods("driven")) == 3)
    selector = namespace.get("podset", "driven-decode")["status"]["selector"]
    assert len(namespace.list("pods", selector)) == 3
