"""`paused` and the `rollout` section, in the simulated cluster."""

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, is_ready, revision_of
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings


def resource(image="first", **sections):
    return service_resource(**{"prefill": None, "decode": {"replicas": 4}, "runtime": {"image": image}} | sections)


def images(cluster):
    return sorted(pod["spec"]["containers"][0]["image"] for pod in cluster.pods())


@pytest.fixture
def cluster():
    return SimulatedCluster(resource()).run_until_ready()


@pytest.mark.parametrize("surge", [1, 2, 4])
def test_a_rollout_never_holds_more_than_its_surge_even_while_old_pods_drain(cluster, surge):
    counts = []
    cluster.after_each_action = lambda action: counts.append(
        (len(cluster.of_kind("Pod")), sum(map(is_ready, cluster.pods())))
    )
    cluster.edit(resource("second", rollout={"maxSurge": surge}))
    cluster.run_until_ready()
    assert (max(total for total, _ in counts), min(ready for _, ready in counts)) == (4 + surge, 4)
    assert images(cluster) == ["second"] * 4


def test_a_paused_service_is_ready_until_an_edit_waits_and_is_still_mended_and_scaled(cluster):
    cluster.edit(resource(paused=True))
    assert cluster.run(10).condition("Ready")["status"] == "True"
    cluster.edit(resource("second", paused=True))
    cluster.evict(cluster.pods()[0])
    cluster.scale("decode", 5)
    assert images(cluster.run(120)) == ["first"] * 5
    assert all(map(is_ready, cluster.pods()))
    assert cluster.condition("Reconciling")["reason"] == "Paused"
    assert cluster.of_kind("Deployment")[0]["spec"]["template"]["spec"]["containers"][0]["image"] == "first"
    cluster.edit(resource("second"))
    assert images(cluster.run_until_ready()) == ["second"] * 5


def test_a_pause_in_mid_rollout_finishes_the_slot_that_has_begun_and_no_other(cluster):
    cluster.edit(resource("second"))
    cluster.run(45)
    cluster.edit(resource("second", paused=True))
    assert images(cluster.run()) == ["first"] * 2 + ["second"] * 2
    assert cluster.condition("Reconciling")["reason"] == "Paused"
    cluster.edit(resource())
    assert images(cluster.run_until_ready()) == ["first"] * 4


def test_a_worker_that_is_too_slow_stalls_the_rollout_until_it_is_ready_after_all(cluster):
    cluster.load_s, (old,) = 300, {revision_of(pod) for pod in cluster.pods()}
    cluster.edit(resource("second", rollout={"progressDeadline": "2m"}))
    assert not cluster.run(110).condition("Stalled")
    stalled = cluster.run(30).condition("Stalled")
    assert (stalled["reason"], "not ready after 2m" in stalled["message"]) == ("ProgressDeadlineExceeded", True)
    assert [revision_of(pod) for pod in cluster.pods() if is_ready(pod)] == [old] * 4
    assert images(cluster.run_until_ready()) == ["second"] * 4


def test_the_drain_timeout_reaches_the_worker_and_its_grace_period_and_is_set_in_one_place():
    pod = SimulatedCluster(resource(rollout={"drainTimeout": "1m30s"})).run(0).pods()[0]["spec"]
    assert "--drain-timeout=90.0" in pod["containers"][0]["args"]
    assert pod["terminationGracePeriodSeconds"] == 105
    with pytest.raises(InvalidResource, match="also set as the option"):
        checked_spec(resource(rollout={"drainTimeout": "1m"}, runtime={"options": {"drain-timeout": 5}}), Settings())
