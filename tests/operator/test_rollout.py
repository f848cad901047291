import dataclasses
import math

import pytest

from service_resources import service_resource
from simulated_cluster import BROKEN_IMAGE, GPU, SimulatedCluster, is_ready, revision_of, role_of, slot_of
from splitserve_operator.planning.actions import Create, Delete
from splitserve_operator.settings import Settings

NEW_OPTIONS = {"options": {"max-sessions": 32}}


def sized(num_prefill, num_decode, **sections):
    prefill = {"replicas": num_prefill} if num_prefill else None
    return service_resource(prefill=prefill, decode={"replicas": num_decode}, **sections)


def ready_cluster(resource=None, **options):
    return SimulatedCluster(resource or service_resource(), **options).run_until_ready()


def record_serving_slots(cluster):
    """A list that gets the number of slots that serve after every action."""
    counts = []

    def record(_):
        counts.append(len({(role_of(pod), slot_of(pod)) for pod in cluster.pods() if is_ready(pod)}))
        assert not cluster.condition("Stalled")

    cluster.after_each_action = record
    return counts


def test_a_service_at_rest_gets_no_action_and_the_same_status():
    cluster = ready_cluster()
    status, num_actions = cluster.resource["status"], len(cluster.actions)
    cluster.run(60)
    assert cluster.actions[num_actions:] == []
    assert cluster.resource["status"] == status


def test_scaling_out_adds_dense_ranks_and_scaling_in_removes_the_highest():
    cluster = ready_cluster()
    first = cluster.names("decode")
    cluster.edit(sized(1, 3))
    assert sorted(map(slot_of, cluster.run_until_ready().pods("decode"))) == [0, 1, 2]
    cluster.edit(sized(1, 1))
    assert cluster.run_until_ready().names("decode") == first


@pytest.mark.parametrize("decode", [{}, {"replicas": 1}])
def test_a_scaled_pod_set_keeps_its_count_until_the_resource_names_a_new_one(decode):
    cluster = ready_cluster(service_resource(decode=decode))
    cluster.scale("decode", 3)
    cluster.edit(service_resource(decode=decode, runtime=NEW_OPTIONS))
    assert len(cluster.run_until_ready().pods("decode")) == 3
    cluster.edit(service_resource(decode={"replicas": 2}, runtime=NEW_OPTIONS))
    assert len(cluster.run_until_ready().pods("decode")) == 2


def test_an_evicted_pod_is_replaced_in_its_slot_under_a_new_name():
    cluster = ready_cluster(sized(1, 3))
    victim = next(pod for pod in cluster.pods("decode") if slot_of(pod) == 1)
    before = set(cluster.names())
    cluster.evict(victim)
    (new,) = [pod for pod in cluster.run_until_ready().pods() if pod["metadata"]["name"] not in before]
    assert (role_of(new), slot_of(new), revision_of(new)) == ("decode", 1, revision_of(victim))
    assert len(cluster.pods()) == 4


def test_a_pod_that_vanishes_is_not_replaced_under_its_old_name():
    cluster = ready_cluster()
    (name,) = cluster.names("decode")
    del cluster.objects["Pod", name]
    assert cluster.run_until_ready().names("decode") != [name]


def test_pods_that_die_at_once_are_remade_with_a_backoff_and_their_cause_is_reported():
    cluster = SimulatedCluster(sized(0, 1))
    cluster.after_each_action = lambda _: [cluster.evict(pod) for pod in cluster.pods()]
    cluster.run(60)
    assert (
        sum(
            isinstance(each, Create) and each.manifest["kind"] == "Pod" and role_of(each.manifest) == "decode"
            for each in cluster.actions
        )
        == 7
    )
    assert "(Evicted): The node was low on memory." in cluster.condition("Ready")["message"]


def test_dead_pods_are_still_replaced_while_the_spec_is_invalid():
    cluster = ready_cluster()
    cluster.edit(service_resource(runtime={"options": {"typo": 1}}))
    cluster.evict(cluster.pods("decode")[0])
    assert [is_ready(pod) for pod in cluster.run(60).pods()] == [True, True]
    assert cluster.condition("Stalled")["reason"] == "InvalidSpec"
    assert cluster.condition("Available")["status"] == "True"


@pytest.mark.parametrize(("num_prefill", "num_decode"), [(1, 1), (1, 3), (3, 1), (0, 2)])
@pytest.mark.parametrize("num_spare", [0, 1, 8])
def test_a_rollout_finishes_and_gives_up_one_slot_only_when_no_gpu_is_spare(num_prefill, num_decode, num_spare):
    num_slots = num_prefill + num_decode
    cluster = ready_cluster(sized(num_prefill, num_decode), num_gpus=num_slots + num_spare)
    before, counts = cluster.names(), record_serving_slots(cluster)
    cluster.edit(sized(num_prefill, num_decode, runtime=NEW_OPTIONS))
    cluster.run_until_ready()
    assert not set(cluster.names()) & set(before)
    assert min(counts) == (num_slots if num_spare else num_slots - 1)
    assert len(cluster.of_kind("ControllerRevision")) == len(cluster.of_kind("PodSet"))


def test_a_rollout_adds_one_pod_at_a_time_to_a_role():
    cluster, sizes = ready_cluster(sized(0, 4)), []
    cluster.after_each_action = lambda _: sizes.append(len(cluster.pods()))
    cluster.edit(sized(0, 4, runtime=NEW_OPTIONS))
    cluster.run_until_ready()
    assert max(sizes) == 5


@pytest.mark.parametrize("pod", [{"resources": {"limits": {GPU: 8}}}, {"nodeSelector": {"pool": "typo"}}])
def test_a_pod_that_would_not_fit_in_the_old_ones_place_never_costs_it(pod):
    cluster = ready_cluster(num_gpus=2)
    (old,) = cluster.pods("decode")
    cluster.edit(service_resource(decode={"replicas": 1, "pod": pod}))
    cluster.run(120)
    assert is_ready(old)
    assert cluster.condition("Stalled")["reason"] == "Unschedulable"


def test_editing_one_role_leaves_the_other_alone():
    cluster = ready_cluster()
    prefill, decode = cluster.names("prefill"), cluster.names("decode")
    cluster.edit(service_resource(prefill={"replicas": 1} | NEW_OPTIONS))
    assert cluster.run_until_ready().names("prefill") != prefill
    cluster.edit(service_resource(prefill=None))
    assert cluster.run_until_ready().names() == decode


def test_respelling_an_option_or_editing_the_router_restarts_no_worker():
    cluster = ready_cluster(service_resource(runtime={"options": {"page-size": 32}}))
    before = cluster.names()
    cluster.edit(service_resource(runtime={"options": {"page_size": "32"}}, router={"replicas": 2}))
    assert cluster.run_until_ready().names() == before


def test_a_broken_revision_stalls_beside_the_old_one_and_a_revert_keeps_the_old_pods():
    cluster = ready_cluster(sized(1, 2))
    before = cluster.names()
    cluster.edit(sized(1, 2, runtime={"image": BROKEN_IMAGE}))
    assert sorted(pod["metadata"]["name"] for pod in cluster.run(120).pods() if is_ready(pod)) == before
    assert cluster.condition("Stalled")["reason"] == "ImagePullFailed"
    cluster.edit(sized(1, 2))
    assert cluster.run_until_ready().names() == before


def test_during_a_stalled_rollout_lost_pods_come_back_on_the_revision_that_worked():
    cluster = ready_cluster(sized(0, 2))
    old_pods = cluster.pods()
    cluster.edit(sized(0, 2, runtime={"image": BROKEN_IMAGE}))
    cluster.run(60)
    for pod in old_pods:
        cluster.evict(pod)
    serving = [(slot_of(pod), revision_of(pod)) for pod in cluster.run(60).pods() if is_ready(pod)]
    assert sorted(serving) == [(0, revision_of(old_pods[0])), (1, revision_of(old_pods[0]))]


def test_a_lost_pod_comes_back_on_the_old_revision_while_the_new_one_cannot_mount():
    cluster = ready_cluster(sized(0, 1))
    (old,) = cluster.pods()
    cluster.load_s = math.inf
    cluster.edit(sized(0, 1, runtime=NEW_OPTIONS))
    (new,) = [pod for pod in cluster.run(5).pods() if pod is not old]
    cluster.record_event(new, "FailedMount", 'secret "typo" not found')
    cluster.evict(old)
    assert [revision_of(pod) for pod in cluster.run(60).pods()] == [revision_of(new), revision_of(old)]


def test_new_defaults_restart_no_worker_and_replacements_keep_the_frozen_template():
    cluster = ready_cluster(settings=Settings(runtime_image="old"))
    before = cluster.names()
    cluster.settings = Settings(runtime_image="new")
    assert cluster.run_until_ready().names() == before
    cluster.evict(cluster.pods()[0])
    assert {pod["spec"]["containers"][0]["image"] for pod in cluster.run_until_ready().pods()} == {"old"}


def test_mending_a_default_image_that_never_worked_unsticks_the_service():
    cluster = SimulatedCluster(service_resource(), settings=Settings(runtime_image=BROKEN_IMAGE)).run(60)
    assert cluster.condition("Stalled")["reason"] == "ImagePullFailed"
    cluster.settings = dataclasses.replace(cluster.settings, runtime_image="mended")
    assert {pod["spec"]["containers"][0]["image"] for pod in cluster.run_until_ready().pods()} == {"mended"}


def test_a_new_secret_replaces_every_pod_that_knew_the_old_one():
    cluster = ready_cluster()
    before, router = cluster.names(), cluster.of_kind("Deployment")[0]["spec"]["template"]
    del cluster.objects["Secret", "chat-cluster"]
    assert not set(cluster.run_until_ready().names()) & set(before)
    assert cluster.of_kind("Deployment")[0]["spec"]["template"] != router


def test_a_pod_stuck_on_a_dead_node_blocks_nothing():
    cluster = ready_cluster()
    (stuck,) = cluster.pods("decode")
    stuck["metadata"]["deletionTimestamp"] = "2099-01-01T00:00:00Z"
    (new,) = cluster.run_until_ready().pods("decode")
    assert slot_of(new) == 0
    assert Delete(stuck) not in cluster.actions


def test_a_resource_that_is_being_deleted_gets_no_action():
    cluster = ready_cluster()
    cluster.resource["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    cluster.objects.clear()
    assert cluster.step(cluster.now) == []
