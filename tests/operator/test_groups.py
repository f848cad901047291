"""Workers of several ranks and of several pods, in the simulated cluster."""

import dataclasses

import pytest

from service_resources import service_resource
from simulated_cluster import (
    GPU,
    SimulatedCluster,
    group_of,
    is_ready,
    node_rank_of,
    revision_of,
    role_of,
    slot_of,
)
from splitserve.launch import serve
from splitserve.options import ServeOptions, from_namespace
from splitserve.protocol.report import Load
from splitserve_operator.inspection.status import describe_service
from splitserve_operator.manifests import label_of, name_of, timestamp
from splitserve_operator.objects.groups import topology_key_of
from splitserve_operator.planning.actions import Create, Delete
from splitserve_operator.planning.observed import Refused
from splitserve_operator.planning.plan import plan
from splitserve_operator.settings import Settings

PAIR = {"parallelism": {"tensor": 2}, "gpusPerPod": 1}
EDIT = {"options": {"max-sessions": 32}}
RACK = {"groupTopologyKey": "example.com/rack"}


def pairs(num_decode=1, **sections):
    return service_resource(**{"prefill": None, "decode": PAIR | {"replicas": num_decode}} | sections)


def running(resource, **options):
    return SimulatedCluster(resource, settings=Settings(allowed=("host-network",)), **options).run_until_ready()


def container(pod):
    return pod["spec"]["containers"][0]


def served_with(pod):
    return from_namespace(ServeOptions, serve.build_parser().parse_args(container(pod)["args"][1:]))


def budget(cluster):
    spec = cluster.objects["PodDisruptionBudget", "chat-workers"]["spec"]
    return {key: spec[key] for key in spec.keys() & {"minAvailable", "maxUnavailable"}}


def crash(pod, words, reason="Error"):
    ended = {"terminated": {"exitCode": 1, "reason": reason, "message": words}}
    pod["status"]["conditions"] = pod["status"]["conditions"][:1]
    pod["status"]["containerStatuses"] = [{"name": "splitserve", "state": ended, "restartCount": 1}]


def test_each_pod_of_a_group_gets_its_gpus_its_ranks_and_its_leaders_address():
    shape = {"tensor": 16, "data": 8, "attention": "data", "experts": "whole"}
    cluster = running(service_resource(decode={"replicas": 2, "parallelism": shape, "gpusPerPod": 8}))
    leaders = {name_of(pod): pod for pod in cluster.leaders("decode")}
    (headless,) = [each for each in cluster.of_kind("Service") if each["spec"].get("clusterIP") == "None"]
    assert headless["spec"]["publishNotReadyAddresses"]
    places = []
    for pod in cluster.pods("decode"):
        options, leader = served_with(pod), leaders[group_of(pod)]
        sizes = options.parallel
        assert (sizes.tp_size, sizes.dp_size, sizes.ep_size, sizes.enable_dp_attention) == (16, 8, 16, True)
        assert (sizes.nnodes, sizes.node_rank) == (2, node_rank_of(pod))
        assert container(pod)["resources"]["limits"] == {GPU: len(sizes.ranks_on(sizes.node_rank))}
        assert headless["spec"]["selector"].items() <= leader["metadata"]["labels"].items()
        assert leader["spec"]["subdomain"] == name_of(headless)
        host = f"{leader['spec']['hostname']}.{name_of(headless)}.default.svc"
        assert sizes.meeting_point == (host, container(leader)["ports"][-1]["containerPort"])
        assert bool(label_of(pod, "splitserve.dev/follower")) == (pod is not leader)
        places.append((options.cluster.replica_slot, label_of(pod, "splitserve.dev/dp-rank"), sizes.node_rank))
    assert sorted(places) == [(0, "0", 0), (0, "0", 1), (1, "8", 0), (1, "8", 1)]
    status = cluster.objects["PodSet", "chat-decode"]["status"]
    assert (status["replicas"], status["readyReplicas"], cluster.resource["status"]["decode"]["summary"]) == (
        2,
        2,
        "2/2",
    )
    assert status["selector"].endswith(",!splitserve.dev/follower")
    rows = [
        row.split()[1:3] for row in describe_service(cluster.resource, cluster.pods("decode"), []).splitlines()[-2:]
    ]
    assert rows == [["decode/leader", "8-15"], ["decode/follower", "8-15"]]


def test_a_worker_of_one_pod_has_all_the_gpus_and_shared_memory_and_no_rendezvous():
    cluster = running(service_resource(decode={"parallelism": {"tensor": 2, "pipeline": 2, "data": 2}}))
    (pod,), (lone,) = cluster.pods("decode"), cluster.pods("prefill")
    assert (container(pod)["resources"]["limits"], served_with(pod).parallel.num_ranks) == ({GPU: 8}, 8)
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]
    assert ("/dev/shm" in str(container(pod)), "/dev/shm" in str(lone)) == (True, False)
    assert (served_with(pod).parallel.dist_init_addr, len(cluster.of_kind("Service"))) == (None, 1)
    assert budget(cluster) == {"maxUnavailable": 1}


def test_fields_that_change_nothing_for_a_role_replace_none_of_its_pods():
    cluster = running(service_resource(decode=PAIR))
    prefill, decode = cluster.names("prefill"), cluster.names("decode")
    cluster.edit(
        service_resource(prefill={"parallelism": {"tensor": 1}, "gpusPerPod": 1}, decode=PAIR, scheduling=RACK)
    )
    assert cluster.run_until_ready().names("prefill") == prefill
    assert not set(cluster.names("decode")) & set(decode)


@pytest.mark.parametrize("node_rank", [0, 1])
@pytest.mark.parametrize("fate", ["deleted", "evicted", "vanished"])
def test_a_group_that_loses_a_pod_is_replaced_whole_and_no_other_is(fate, node_rank):
    cluster = running(pairs(2))
    lost, kept = ([pod for pod in cluster.pods() if slot_of(pod) == slot] for slot in (0, 1))
    match fate:
        case "deleted":
            cluster.perform(Delete(lost[node_rank]), cluster.now)
        case "evicted":
            cluster.evict(lost[node_rank])
        case "vanished":
            del cluster.objects["Pod", name_of(lost[node_rank])]
    assert cluster.run(0).resource["status"]["decode"]["summary"] == "1/2"
    names = set(cluster.run_until_ready().names())
    assert (len(names), names & set(map(name_of, lost + kept))) == (4, set(map(name_of, kept)))


@pytest.mark.parametrize("victim", ["old", "new"])
def test_a_group_that_loses_a_pod_in_mid_rollout_returns_on_one_revision(victim):
    cluster = running(pairs(2))
    old = revision_of(cluster.pods()[0])
    cluster.edit(pairs(2, runtime=EDIT))
    pod = [pod for pod in cluster.run(10).pods() if (revision_of(pod) == old) == (victim == "old")][-1]
    cluster.perform(Delete(pod), cluster.now)
    assert group_of(pod) not in map(group_of, cluster.run(0).pods())
    groups = {(group_of(each), revision_of(each)) for each in cluster.pods()}
    assert len(cluster.pods()) == 2 * len(groups) == 2 * len(cluster.leaders())
    assert old not in map(revision_of, cluster.run_until_ready().pods())


def test_a_group_that_was_made_in_part_is_finished_and_one_that_is_refused_leaves_its_slot_to_the_old_revision():
    cluster = running(pairs())
    old = cluster.pods()
    cluster.edit(pairs(runtime=EDIT))
    perform, refused = cluster.perform, []

    def refuse_new_followers(action, now):
        pod = action.manifest
        if isinstance(action, Create) and label_of(pod, "splitserve.dev/follower"):
            return refused.append(Refused(pod, "exceeded quota"))
        return perform(action, now)

    cluster.perform = refuse_new_followers
    for _ in range(10):
        cluster.step(cluster.now)
    (leader,) = [pod for pod in cluster.pods() if pod not in old]
    assert {name_of(each.manifest) for each in refused} == {f"{name_of(leader)}-1"}

    cluster.evict(old[0])
    observed = dataclasses.replace(cluster.observe(cluster.now), refused=refused)
    made = [
        each.manifest for each in plan(cluster.resource, observed, cluster.settings).actions if isinstance(each, Create)
    ]
    assert [revision_of(pod) for pod in made].count(revision_of(old[0])) == 2

    cluster.perform = perform
    assert cluster.run_until_ready().names() == [name_of(leader), f"{name_of(leader)}-1"]


@pytest.mark.parametrize(("prefill", "num_gpus"), [(PAIR, 6), (PAIR, 7), (PAIR, 10), ({}, 5), ({}, 6), (None, 5)])
def test_groups_roll_one_at_a_time_whatever_is_spare_though_the_scheduler_places_pod_by_pod(prefill, num_gpus):
    cluster, counts = running(pairs(2, prefill=prefill), num_gpus=num_gpus), []
    before, num_slots = cluster.names(), len(cluster.leaders())

    def record(_):
        counts.append(len({(role_of(pod), slot_of(pod)) for pod in cluster.leaders() if is_ready(pod)}))
        assert len(cluster.leaders("decode")) <= 3

    cluster.after_each_action = record
    cluster.edit(pairs(2, prefill=prefill, runtime=EDIT))
    assert not set(cluster.run_until_ready().names()) & set(before)
    assert min(counts) == (num_slots if num_gpus == 10 else num_slots - 1)


def test_of_two_groups_that_hold_half_a_place_each_one_gets_both():
    cluster = SimulatedCluster(pairs(2), num_gpus=2).run(120)
    assert [slot_of(pod) for pod in cluster.pods() if is_ready(pod)] == [0, 0]
    num_actions = len(cluster.actions)
    assert (cluster.run(60).actions[num_actions:], cluster.condition("Stalled")["reason"]) == ([], "Unschedulable")


@pytest.mark.parametrize(
    ("old", "new", "num_gpus", "fits"),
    [
        pytest.param(pairs(), pairs(decode={"parallelism": {"tensor": 4}, "gpusPerPod": 1}), 3, False, id="larger"),
        pytest.param(pairs(decode={"parallelism": {"tensor": 2}}), pairs(), 2, True, id="one pod into two"),
        pytest.param(pairs(scheduling=RACK), pairs(scheduling=RACK, runtime=EDIT), 2, True, id="same rack"),
        pytest.param(pairs(scheduling=RACK), pairs(scheduling=RACK, runtime=EDIT), 3, False, id="begun in some rack"),
        pytest.param(pairs(), pairs(scheduling=RACK), 2, False, id="the old one may span racks"),
    ],
)
def test_an_old_worker_goes_first_only_if_the_new_group_is_sure_to_fit_then(old, new, num_gpus, fits):
    cluster = running(old, num_gpus=num_gpus)
    pods = cluster.pods()
    cluster.edit(new)
    cluster.run(150)
    assert (cluster.condition("Ready")["status"], all(map(is_ready, pods))) == (str(fits), not fits)


def test_a_groups_pods_stay_in_one_domain_beside_the_users_own_terms_and_are_admitted_together():
    theirs, required = {"topologyKey": "zone", "labelSelector": {}}, "requiredDuringSchedulingIgnoredDuringExecution"
    decode = PAIR | {"replicas": 2, "pod": {"affinity": {"podAffinity": {required: [theirs]}}}}
    cluster = running(service_resource(decode=decode, scheduling=RACK | {"queue": "gpus"}))
    for pod in cluster.pods("decode"):
        ours = {
            "topologyKey": "example.com/rack",
            "labelSelector": {"matchLabels": {"splitserve.dev/group": group_of(pod)}},
        }
        assert pod["spec"]["affinity"] == {"podAffinity": {required: [theirs, ours]}}
        assert label_of(pod, "kueue.x-k8s.io/pod-group-name") == group_of(pod)
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    (lone,) = cluster.pods("prefill")
    assert ("affinity" in lone["spec"], "pod-group" in str(lone["metadata"])) == (False, False)


@pytest.mark.parametrize("theirs", [None, {"requiredDuringSchedulingIgnoredDuringExecution": None}])
def test_a_null_in_the_users_affinity_counts_as_no_terms(theirs):
    decode = PAIR | {"pod": {"affinity": {"podAffinity": theirs}}}
    cluster = running(service_resource(prefill=None, decode=decode, scheduling=RACK))
    assert [topology_key_of(pod) for pod in cluster.of_kind("Pod")] == ["example.com/rack"] * 2


def test_the_budget_allows_one_pod_less_than_all_and_follows_the_count_while_the_service_stays_ready():
    cluster = running(service_resource(decode=PAIR | {"autoscaling": {"external": True}}))
    assert budget(cluster) == {"minAvailable": 2}
    cluster.scale("decode", 3)
    cluster.step(cluster.now)
    assert (budget(cluster), cluster.condition("Ready")["status"]) == ({"minAvailable": 6}, "True")


def test_prometheus_scrapes_only_leaders():
    monitor = running(pairs(monitoring={"podMonitor": True})).objects["PodMonitor", "chat-workers"]
    assert {"key": "splitserve.dev/follower", "operator": "DoesNotExist"} in monitor["spec"]["selector"][
        "matchExpressions"
    ]


def test_on_the_hosts_network_a_group_meets_at_a_port_that_its_leader_drew():
    cluster = running(service_resource(prefill=PAIR | {"pod": {"hostNetwork": True}}))
    leader, follower = cluster.pods("prefill")
    ports = [[port["hostPort"] for port in container(pod)["ports"]] for pod in (leader, follower)]
    assert (len(set(ports[0] + ports[1])), ports[1]) == (5, [served_with(follower).http.port])
    assert {served_with(pod).parallel.meeting_point[1] for pod in (leader, follower)} == {ports[0][-1]}
    assert "sglang.ai/bootstrap-port" not in follower["metadata"]["annotations"]
    crash(leader, "node 1 has ended")
    crash(follower, "Address already in use")
    assert not set(cluster.run(0).names()) & {name_of(leader), name_of(follower)}


def test_the_status_names_the_pod_that_is_the_cause_and_not_those_that_followed_it():
    cluster = running(pairs())
    leader, follower = cluster.pods()
    refusal = "splitserve serve: --tp-size 2 does not divide this model's 9 attention heads; these sizes do: 1, 3, 9"
    crash(leader, refusal)
    crash(follower, "splitserve serve: node 0 has ended")
    assert cluster.run(0).condition("Stalled")["message"].endswith(refusal)
    crash(follower, "", reason="OOMKilled")
    assert cluster.run(0).condition("Stalled")["message"].startswith(f"pod {name_of(follower)} was killed")


def test_a_restart_of_a_follower_fails_a_canary():
    steps = {"steps": [{"traffic": 50, "hold": "1h"}]}
    cluster = running(pairs(rollout=steps))
    cluster.edit(pairs(rollout=steps, runtime=EDIT))
    ended = {"terminated": {"finishedAt": timestamp(cluster.run(60).now)}}
    cluster.pods()[-1]["status"]["containerStatuses"] = [{"name": "splitserve", "lastState": ended}]
    assert cluster.run(0).condition("Stalled")["reason"] == "CanaryFailed"


def test_the_autoscaler_knows_that_a_worker_has_a_pool_for_each_engine():
    cluster = running(pairs(decode={"parallelism": {"data": 4}, "gpusPerPod": 2, "autoscaling": {"max": 8}}))
    cluster.loads = {"decode": Load(kv_usage=5.5)}
    assert (len(cluster.run(120).leaders()), len(cluster.pods())) == (2, 4)
