"""The built-in autoscaler, and idling."""

import pytest

from service_resources import service_resource
from simulated_cluster import BROKEN_IMAGE, SimulatedCluster, is_ready
from splitserve.protocol.report import Load

AUTOSCALED = {
    "prefill": {"autoscaling": {"max": 8, "queuedTokens": 1000}},
    "decode": {"autoscaling": {"min": 2, "max": 4}},
}


def counts(cluster):
    return [len(cluster.pods(role)) for role in ("prefill", "decode")]


def staying_ready(resource):
    def check(_):
        assert [cluster.condition(each)["status"] for each in ("Ready", "Available")] == ["True"] * 2

    cluster = SimulatedCluster(resource).run_until_ready()
    cluster.after_each_action = check
    return cluster


def test_each_role_follows_its_own_signal_within_its_limits_and_the_service_stays_ready():
    cluster = staying_ready(service_resource(**AUTOSCALED))
    assert counts(cluster.run(60)) == [1, 2]
    cluster.loads = {"prefill": Load(num_queued_tokens=1090, kv_usage=9), "decode": Load(kv_usage=2.1)}
    assert counts(cluster.run(60)) == [1, 3]
    cluster.loads = {"prefill": Load(num_queued_tokens=4500), "decode": Load(kv_usage=100)}
    assert counts(cluster.run(200)) == [5, 4]
    cluster.loads = {}
    assert counts(cluster.run(280)) == [5, 4]
    assert counts(cluster.run(60)) == [3, 3]
    assert counts(cluster.run(900)) == [1, 2]


def test_a_queue_that_grows_while_workers_load_at_most_doubles_them():
    cluster = SimulatedCluster(service_resource(**AUTOSCALED)).run_until_ready()
    cluster.load_s, cluster.loads = 600, {"prefill": Load(num_queued_tokens=10**6)}
    assert counts(cluster.run(500))[0] == 2


@pytest.mark.parametrize("interruption", ["burst", "silence"])
def test_scaling_in_waits_for_an_unbroken_stretch_of_low_load(interruption):
    cluster = SimulatedCluster(service_resource(**AUTOSCALED)).run_until_ready()
    cluster.loads = busy = {"decode": Load(kv_usage=3)}
    cluster.run(100)
    for _ in range(3):
        cluster.loads, cluster.router_failure = {}, None
        assert counts(cluster.run(200))[1] == 4
        cluster.loads, cluster.router_failure = (busy, None) if interruption == "burst" else ({}, "no answer")
        cluster.run(25)


def test_an_external_autoscaler_is_left_alone_and_the_service_stays_ready():
    cluster = staying_ready(service_resource(decode={"autoscaling": {"external": True}}))
    cluster.scale("decode", 5)
    assert counts(cluster.run(600)) == [1, 5]


@pytest.mark.parametrize("meanwhile", [{}, {"paused": True}, {"runtime": {"options": {"typo": 1}}}], ids=str)
def test_an_idle_service_wakes_with_its_counts_whatever_has_become_of_its_spec(meanwhile):
    cluster = SimulatedCluster(service_resource(idle={"after": "2m"})).run_until_ready()
    cluster.scale("decode", 3)
    cluster.last_request_at = cluster.run(60).now
    assert counts(cluster.run(115)) == [1, 3]
    assert counts(cluster.run(10)) == [0, 0]
    assert (cluster.state.is_idle, cluster.condition("Ready")["reason"]) == (True, "Idle")
    num_actions = len(cluster.run(30).actions)
    assert cluster.run(300).actions[num_actions:] == []

    cluster.edit(service_resource(idle={"after": "2m"}, **meanwhile))
    cluster.last_request_at = cluster.now
    assert counts(cluster.run(0)) == [1, 3]
    assert all(map(is_ready, cluster.run(30).serving_pods()))


def test_the_time_asleep_is_no_reason_to_scale_in():
    cluster = SimulatedCluster(service_resource(idle={"after": "1m"}, **AUTOSCALED)).run_until_ready()
    cluster.scale("decode", 4)
    assert counts(cluster.run(900)) == [0, 0]
    cluster.last_request_at = cluster.now
    assert counts(cluster.run(30)) == [1, 4]


def test_falling_asleep_and_waking_stay_ready():
    cluster = staying_ready(service_resource(idle={"after": "1m"}))
    assert counts(cluster.run(100)) == [0, 0]
    cluster.last_request_at = cluster.now
    assert counts(cluster.run(30)) == [1, 1]


def test_a_slow_start_is_not_taken_for_idleness():
    cluster = SimulatedCluster(service_resource(idle={"after": "1m"}), load_s=600).run_until_ready()
    assert counts(cluster.run(55)) == [1, 1]


def test_an_edit_wakes_the_service_so_that_a_broken_one_is_never_ready():
    cluster = SimulatedCluster(service_resource(idle={"after": "1m"})).run(200)
    cluster.edit(service_resource(idle={"after": "1m"}, runtime={"image": BROKEN_IMAGE}))
    cluster.after_each_action = lambda _: states.append(cluster.condition("Ready"))
    states = []
    assert cluster.run(300).condition("Stalled")["reason"] == "ImagePullFailed"
    assert not any(each["status"] == "True" and each["observedGeneration"] == 2 for each in states)


def test_routers_that_cannot_be_asked_keep_the_workers_up():
    cluster = SimulatedCluster(service_resource(idle={"after": "1m"})).run(200)
    cluster.router_failure = "it does not answer"
    assert counts(cluster.run(300)) == [1, 1]
    assert cluster.condition("Stalled")["reason"] == "RouterUnreachable"
