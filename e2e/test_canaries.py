"""Canary steps, with another model as the new revision, so that each answer shows who gave it."""

import pytest

from kube import condition, label, name_of, uids, wait_for

OTHER = {"uri": "pvc://weights/other"}
LENIENT = {"maxSlowdownPercent": 100_000}  # the test machine's other work decides the latencies


@pytest.fixture(scope="module")
def service(namespace, tiny):
    service = tiny("canary", prefill=None)
    service.models = ["tiny", "other"]
    namespace.wait_for_workers("canary", 1)
    return service


def begin_canary(namespace, service, steps):
    """Gives the new pod, once it has its share."""
    old = uids(namespace.pods("canary"))
    service.apply(model=OTHER, rollout=LENIENT | {"steps": steps})
    wait_for("the first step", lambda: "since" in service.status().get("canary", {}))
    return next(pod for pod in namespace.pods("canary") if not uids([pod]) & old)


def test_scaling_takes_effect_in_mid_canary_and_one_that_crashes_gives_back_its_traffic(namespace, service):
    (old,) = namespace.pods("canary")
    with service.traffic(pause_s=0.1) as answers:
        new = begin_canary(namespace, service, [{"traffic": 30, "hold": "1h"}])
        wait_for("an answer of the canary", lambda: any(answer["model"] == "other" for answer in answers))
        assert sorted(each["trafficPercent"] for each in service.status()["revisions"]) == [30, 70]

        namespace.kubectl("scale", "podset/canary-decode", "--replicas=2")
        added = wait_for(
            "a pod for the new slot", lambda: [pod for pod in namespace.pods("canary") if label(pod, "slot") == "1"]
        )
        assert [label(pod, "revision") for pod in added] == [label(old, "revision")]
        namespace.kubectl("scale", "podset/canary-decode", "--replicas=1")
        wait_for("that pod to go", lambda: uids(namespace.pods("canary")) == uids([old, new]))

    # Its model has no other worker, so a stream that it had begun could only wait for its return.
    service.kill(new)
    assert name_of(new) in namespace.wait_for_stall("canary", "CanaryFailed")
    assert condition(namespace.get("ssvc", "canary"), "Available")
    wait_for("the canary to go", lambda: uids(namespace.pods("canary")) == uids([old]))
    assert {service.check_answer()["model"] for _ in range(20)} == {"tiny"}
    service.apply()
    assert uids(namespace.wait_for_workers("canary", 1)) == uids([old])


def test_a_sound_canary_goes_through_its_steps_and_takes_over(namespace, service):
    with service.traffic(pause_s=0.1):
        new = begin_canary(namespace, service, [{"traffic": 10, "hold": "5s"}, {"traffic": 60, "hold": "10s"}])
        wait_for("the second step", lambda: service.status().get("canary", {}).get("step") == 1)
        wait_for("the old pod to go", lambda: uids(namespace.pods("canary")) == uids([new]))
        namespace.wait_for_workers("canary", 1)
    wait_for("the new model alone", lambda: {service.check_answer()["model"] for _ in range(10)} == {"other"})
