"""Random edits, crashes and scaling, with the operator stopped and started between any two of its actions."""

from collections import Counter

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from service_resources import service_resource
from simulated_cluster import (
    BROKEN_IMAGE,
    CUT_OFF_IMAGE,
    DRAIN_S,
    FAULTY_IMAGE,
    SimulatedCluster,
    group_of,
    image_of,
    is_ready,
    kv_layout_of,
    node_rank_of,
    revision_of,
    role_of,
    slot_of,
)
from splitserve_operator.manifests import label_of, name_of
from splitserve_operator.planning.actions import Create, Delete
from splitserve_operator.planning.plan import plan

ROLES = ("prefill", "decode")
MAX_REPLICAS = 3
BAD_IMAGES = (BROKEN_IMAGE, CUT_OFF_IMAGE, FAULTY_IMAGE)
STEPS = [[], [{"traffic": 10, "hold": "20s"}], [{"traffic": 30, "hold": "10s"}, {"traffic": 70, "hold": "10s"}]]
counts = st.integers(0, MAX_REPLICAS)
group_sizes = st.sampled_from([1, 1, 2])
events = st.one_of(
    st.tuples(st.just("group size"), st.sampled_from(ROLES), group_sizes),
    st.tuples(st.just("image"), st.sampled_from(["first", "second", "third", *BAD_IMAGES])),
    st.tuples(st.just("steps"), st.sampled_from(STEPS)),
    st.tuples(st.just("page size"), st.sampled_from([16, 32])),
    st.tuples(st.just("branch"), st.sampled_from(["b" * 40, "c" * 40, None])),
    st.tuples(st.just("replicas"), st.sampled_from(ROLES), counts),
    st.tuples(st.just("scale"), st.sampled_from(ROLES), counts),
    st.tuples(st.sampled_from(["evict", "vanish"]), st.integers(0, 11)),
    st.tuples(st.just("run"), st.sampled_from([5, 20, 60, 120])),
    st.tuples(st.just("die after"), st.integers(0, 3)),
    st.tuples(st.just("tick")),
    st.tuples(st.just("paused"), st.booleans()),
    st.tuples(st.just("surge"), st.integers(1, MAX_REPLICAS)),
)


class Scenario:
    def __init__(self, num_prefill, num_decode, num_spare, steps, sizes):
        self.sizes = dict(zip(ROLES, sizes, strict=True))
        self.largest_sizes = dict(self.sizes)
        self.steps, self.page_size = steps, 16
        self.image, self.declared = "first", {"prefill": num_prefill, "decode": num_decode}
        self.is_paused, self.surge = False, 1
        self.cluster = SimulatedCluster(
            self.resource(), num_gpus=num_prefill * sizes[0] + num_decode * sizes[1] + num_spare
        )
        self.cluster.run_until_ready()
        self.cluster.after_each_action = self.check

    def resource(self):
        roles = {
            role: {"replicas": count, "parallelism": {"tensor": self.sizes[role]}, "gpusPerPod": 1}
            for role, count in self.declared.items()
        }
        return service_resource(
            runtime={"image": self.image, "options": {"page-size": self.page_size}},
            rollout={"maxSurge": self.surge, "steps": self.steps},
            paused=self.is_paused,
            **roles,
        )

    def slots(self):
        pod_sets = self.cluster.of_kind("PodSet")
        return {(role_of(each), slot) for each in pod_sets for slot in range(each["spec"]["replicas"])}

    def play(self, event):
        cluster, pods = self.cluster, self.cluster.pods()
        match event:
            case "image", image:
                self.image = image
                cluster.edit(self.resource())
            case "replicas", role, count:
                self.declared[role] = count
                cluster.edit(self.resource())
            case "group size", role, size:
                self.sizes[role], self.largest_sizes[role] = size, max(size, self.largest_sizes[role])
                cluster.edit(self.resource())
            case "paused", is_paused:
                self.is_paused = is_paused
                cluster.edit(self.resource())
            case "surge", surge:
                self.surge = surge
                cluster.edit(self.resource())
            case "steps", steps:
                self.steps = steps
                cluster.edit(self.resource())
            case "page size", page_size:
                self.page_size = page_size
                cluster.edit(self.resource())
            case "branch", commit:
                cluster.branch_head = commit
            case "scale", role, count:
                cluster.scale(role, count)
            case "evict", index if pods:
                cluster.evict(pods[index % len(pods)])
            case "vanish", index if pods:
                del cluster.objects["Pod", name_of(pods[index % len(pods)])]
            case "run", seconds:
                cluster.run(seconds)
            case "die after", num_actions:
                for action in plan(cluster.resource, cluster.observe(cluster.now), cluster.settings).actions[
                    :num_actions
                ]:
                    cluster.perform(action, cluster.now)
            case ("tick",):
                cluster.tick()

    def num_missing(self, pod):
        """How many pods of its worker are not ready, or not there."""
        group = [each for each in self.cluster.pods() if group_of(each) == group_of(pod)] if group_of(pod) else [pod]
        return int(label_of(pod, "splitserve.dev/group-size") or 1) - sum(map(is_ready, group))

    def check(self, action):
        cluster = self.cluster
        ranks = Counter((role_of(pod), revision_of(pod), slot_of(pod), node_rank_of(pod)) for pod in cluster.pods())
        assert max(ranks.values(), default=1) == 1, "two pods have one rank"
        assert not (cluster.condition("Stalled") and cluster.condition("Reconciling"))

        pod = action.manifest
        was_ready = {"type": "Ready", "status": "True"} in pod.get("status", {}).get("conditions", [])
        trial = cluster.state.trial
        # A group stops serving with the first pod that it loses.
        had_traffic = was_ready and revision_of(pod) not in trial.untested and self.num_missing(pod) == 1
        if isinstance(action, Delete) and had_traffic and (role_of(pod), slot_of(pod)) in self.slots():
            serving = [each for each in cluster.leaders() if self.num_missing(each) == 0]
            down = self.slots() - {(role_of(each), slot_of(each)) for each in serving}
            if (role_of(pod), slot_of(pod)) in down:
                assert len(down) == 1, "a slot was given up while another was down"

        if isinstance(action, Create) and pod["kind"] == "Pod" and role_of(pod) in ROLES:
            phases = {each["revision"]: each["phase"] for each in cluster.resource["status"].get("revisions", [])}
            is_held_back = revision_of(pod) in trial.untested + trial.canary
            assert is_held_back or phases[revision_of(pod)] == "Accepted", "routers would trust a new revision"


@settings(max_examples=80, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    counts,
    counts,
    st.integers(0, 2),
    st.sampled_from(STEPS),
    st.tuples(group_sizes, group_sizes),
    st.lists(events, max_size=16),
)
@example(1, 2, 1, [], (1, 1), [("image", "second"), ("scale", "prefill", 3), ("replicas", "decode", 3)])
@example(2, 3, 1, STEPS[2], (1, 1), [("vanish", 4), ("tick",), ("page size", 32)])
def test_any_history_keeps_ranks_unique_and_ends_on_the_last_good_edit(
    num_prefill, num_decode, num_spare, steps, sizes, history
):
    scenario = Scenario(num_prefill, num_decode, num_spare, steps, sizes)
    cluster = scenario.cluster
    for event in history:
        scenario.play(event)
    scenario.play(("paused", False))
    cluster.branch_head = cluster.branch_head or "d" * 40
    if scenario.image in BAD_IMAGES:
        scenario.play(("image", "second"))
    cluster.settle(cluster.now)
    cluster.num_gpus = max(cluster.num_gpus, sum(scenario.largest_sizes[role] for role, _ in scenario.slots()))

    cluster.run_until_ready()
    assert sorted((role_of(pod), slot_of(pod), node_rank_of(pod)) for pod in cluster.pods()) == sorted(
        (role, slot, node_rank) for role, slot in scenario.slots() for node_rank in range(scenario.sizes[role])
    )
    assert all(is_ready(pod) and image_of(pod) == scenario.image for pod in cluster.pods())
    assert cluster.serving_pods() == cluster.pods()
    assert len({tuple(kv_layout_of(pod)) for pod in cluster.pods()}) <= 1
    num_actions = len(cluster.run(DRAIN_S).actions)  # Ready does not wait for pods that are leaving
    assert cluster.run(20).actions[num_actions:] == []
