"""A scheduler, kubelets, a hub and a router around the in-memory cluster, on a clock that the test turns."""

import dataclasses
import math
from datetime import UTC, datetime, timedelta

from splitserve.protocol.report import Durations, Probe, RouterReport, Score
from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.manifests import condition_of, is_terminating, label_of, name_of, seconds_since, timestamp
from splitserve_operator.objects.router import state_in
from splitserve_operator.planning.actions import Create, Delete
from splitserve_operator.planning.reports import DemandLog, Reports
from splitserve_operator.settings import Settings

TICK_S = 5
DRAIN_S = 10
BROKEN_IMAGE = "broken"
POOLING_IMAGE = "pooling"  # its model embeds
CUT_OFF_IMAGE = "cut-off"  # it serves, but no KV moves through it
FAULTY_IMAGE = "faulty"  # a tenth of its streams have to be resumed
SLOW_IMAGE = "slow"
GPU = "nvidia.com/gpu"


def is_ready(pod):
    return condition_of(pod, "Ready").get("status") == "True" and not is_terminating(pod)


def role_of(pod):
    return label_of(pod, "splitserve.dev/role")


def slot_of(pod):
    return int(label_of(pod, "splitserve.dev/slot"))


def node_rank_of(pod):
    return int(label_of(pod, "splitserve.dev/node-rank"))


def group_of(pod):
    return label_of(pod, "splitserve.dev/group")


def revision_of(pod):
    return label_of(pod, "splitserve.dev/revision")


def image_of(pod):
    return pod["spec"]["containers"][0]["image"]


def kv_layout_of(pod):
    return [
        word
        for word in pod["spec"]["containers"][0]["args"]
        if word.startswith(("--model-path", "--revision", "--page-size"))
    ]


class SimulatedCluster(MemoryCluster):
    def __init__(self, resource, num_gpus=100, settings=Settings(), load_s=20):  # noqa: B008
        super().__init__(resource, settings, entropy=b"test")
        self.num_gpus = num_gpus
        self.load_s = load_s
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.actions = []
        self.after_each_action = lambda action: None
        self.branch_head = "a" * 40  # None while the hub is away
        self.missing_apis = ()
        self.adapter_problems = {}
        self.router_failure = self._failing_since = None
        self.loads = {}
        self.last_request_at = None
        self._router_started_at = self.now
        self._demands = DemandLog()

    @property
    def state(self):
        return state_in(self.objects.get(("ConfigMap", "chat")))

    def serving_pods(self):
        """Those that a router would give requests to."""
        trial, ready = self.state.trial, list(filter(is_ready, self.pods()))
        held_back = trial.untested + (() if trial.percent else trial.canary)
        return [pod for pod in ready if revision_of(pod) not in held_back] or ready

    def observe(self, now):
        self._failing_since = (self._failing_since or now) if self.router_failure else None
        latest = [] if self.router_failure else [self._report()]
        reports = Reports(latest, self.router_failure, self._demands.demands, self._failing_since)
        return dataclasses.replace(super().observe(now), reports=reports, missing_apis=self.missing_apis)

    def resolve(self, pod):
        ended = (
            {"exitCode": 0, "message": self.branch_head} if self.branch_head else {"exitCode": 1, "message": "no hub"}
        )
        container = {"name": "splitserve", "state": {"terminated": ended}, "restartCount": 2}
        pod["status"] = {"phase": "Succeeded" if self.branch_head else "Running", "containerStatuses": [container]}

    def _report(self):
        trial, ready = self.state.trial, list(filter(is_ready, self.pods()))
        probes = {}
        for pod in (pod for pod in ready if revision_of(pod) in trial.untested):
            peers = [
                each for each in ready if role_of(each) != role_of(pod) and kv_layout_of(each) == kv_layout_of(pod)
            ]
            pools = image_of(pod) == POOLING_IMAGE
            outcome = "alone" if pools or not peers else "failed" if image_of(pod) == CUT_OFF_IMAGE else "moved"
            probes[revision_of(pod)] = Probe(outcome=outcome, transport="tcp", detail="simulated", needs_peer=not pools)
        images = {image_of(pod) for pod in ready if revision_of(pod) in trial.canary}

        def score(num_resumed, token_s):
            durations = Durations(count=100, log_sum=100 * math.log(token_s))
            return Score(num_requests=100, num_resumed=num_resumed, first_token=durations, next_token=durations)

        return RouterReport(
            uptime_s=(self.now - self._router_started_at).total_seconds(),
            quiet_s=self.last_request_at and (self.now - self.last_request_at).total_seconds(),
            loads=self.loads,
            probes=probes,
            round=trial.round,
            canary=score(10 * (FAULTY_IMAGE in images), 0.03 if SLOW_IMAGE in images else 0.011),
            others=score(0, 0.01),
            adapter_problems=self.adapter_problems,
        )

    def pods(self, role=None):
        roles = (role,) if role else ("prefill", "decode")
        return [pod for pod in self.of_kind("Pod") if not is_terminating(pod) and role_of(pod) in roles]

    def leaders(self, role=None):
        return [pod for pod in self.pods(role) if node_rank_of(pod) == 0]

    def names(self, role=None):
        return sorted(map(name_of, self.pods(role)))

    def condition(self, condition_type):
        return condition_of(self.resource, condition_type)

    def edit(self, resource):
        self.resource["spec"] = resource["spec"]
        self.resource["metadata"]["generation"] += 1

    def scale(self, role, replicas):
        pod_set = self.objects["PodSet", f"chat-{role}"]
        pod_set["spec"]["replicas"] = replicas
        pod_set["metadata"]["generation"] += 1

    def evict(self, pod):
        pod["status"] = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."}

    def record_event(self, pod, reason, message):
        event = {"kind": "Event", "reason": reason, "message": message, "involvedObject": pod["metadata"]}
        self.objects["Event", f"{name_of(pod)}.{reason}"] = event

    def run(self, seconds=600):
        for _ in range(seconds // TICK_S):
            self.settle(self.now)
            self.tick()
        self.settle(self.now)
        return self

    def run_until_ready(self):
        self.settle(self.now)
        for _ in range(300):
            if self.condition("Ready")["status"] == "True":
                return self
            self.run(TICK_S)
        raise AssertionError(f"never Ready: {self.condition('Ready')}")

    def perform(self, action, now):
        self.actions.append(action)
        is_pod = action.manifest["kind"] == "Pod"
        if is_pod and isinstance(action, Create):
            assert ("Pod", name_of(action.manifest)) not in self.objects
        if is_pod and isinstance(action, Delete) and self._holds_gpu(action.manifest):
            action.manifest["metadata"].setdefault("deletionTimestamp", timestamp(now + timedelta(seconds=DRAIN_S)))
        else:
            super().perform(action, now)
        self.after_each_action(action)

    def tick(self):
        self.now += timedelta(seconds=TICK_S)
        self._demands.add(self.now, self.observe(self.now).reports.latest)
        for pod in self.pods("resolver"):
            self.resolve(pod)
        for pod in self.of_kind("Pod"):
            if is_terminating(pod) and seconds_since(pod["metadata"]["deletionTimestamp"], self.now) >= 0:
                del self.objects["Pod", name_of(pod)]
        # Like the real scheduler, it knows nothing of groups: those that are made together get their nodes in turns.
        for pod in sorted(self.pods(), key=lambda pod: (pod["metadata"]["creationTimestamp"], node_rank_of(pod))):
            if self._holds_gpu(pod):
                self._start(pod)
            elif pod["status"].get("phase") != "Failed":
                self._schedule(pod)
        for deployment in self.of_kind("Deployment"):
            counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), deployment["spec"]["replicas"])
            deployment["status"] = counts | {"observedGeneration": deployment["metadata"]["generation"]}

    def _holds_gpu(self, pod):
        return condition_of(pod, "PodScheduled").get("status") == "True"

    def _schedule(self, pod):
        def wanted(pod):
            return pod["spec"]["containers"][0]["resources"]["limits"][GPU]

        num_free = self.num_gpus - sum(wanted(each) for each in self.of_kind("Pod") if self._holds_gpu(each))
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": timestamp(self.now)}
        if "nodeSelector" in pod["spec"] or wanted(pod) > num_free:
            cause = (
                "node(s) didn't match Pod's node selector" if "nodeSelector" in pod["spec"] else f"Insufficient {GPU}"
            )
            message = f"0/1 nodes are available: 1 {cause}. preemption: 0/1 nodes are available: 1 No victims found."
            refusal = {"status": "False", "reason": "Unschedulable", "message": message}
            scheduled = condition_of(pod, "PodScheduled") or scheduled | refusal
        pod["status"] = {"phase": "Pending", "conditions": [scheduled]}

    def _start(self, pod):
        image, scheduled = pod["spec"]["containers"][0]["image"], condition_of(pod, "PodScheduled")
        if image == BROKEN_IMAGE:
            state = {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}
            pod["status"]["containerStatuses"] = [{"name": "splitserve", "image": image, "state": state}]
        elif self._has_loaded(pod):
            group = [each for each in self.pods() if group_of(each) == group_of(pod)] if group_of(pod) else [pod]
            is_whole = sum(map(self._has_loaded, group)) == int(label_of(pod, "splitserve.dev/group-size") or 1)
            ready = [{"type": "Ready", "status": "True"}] if is_whole else []
            pod["status"] = {"phase": "Running", "conditions": [scheduled, *ready]}

    def _has_loaded(self, pod):
        since = condition_of(pod, "PodScheduled").get("lastTransitionTime")
        return self._holds_gpu(pod) and seconds_since(since, self.now) >= self.load_s
