"""A scheduler, kubelets and a Deployment controller around the in-memory cluster, on a clock that the test turns."""

from datetime import UTC, datetime, timedelta

from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.manifests import condition_of, is_terminating, label_of, name_of, seconds_since, timestamp
from splitserve_operator.planning.actions import Create, Delete
from splitserve_operator.settings import Settings

TICK_S = 5
DRAIN_S = 10
BROKEN_IMAGE = "broken"
GPU = "nvidia.com/gpu"


def is_ready(pod):
    return condition_of(pod, "Ready").get("status") == "True" and not is_terminating(pod)


def role_of(pod):
    return label_of(pod, "splitserve.dev/role")


def slot_of(pod):
    return int(label_of(pod, "splitserve.dev/dp-rank"))


def revision_of(pod):
    return label_of(pod, "splitserve.dev/revision")


class SimulatedCluster(MemoryCluster):
    def __init__(self, resource, num_gpus=100, settings=Settings(), load_s=20):  # noqa: B008
        super().__init__(resource, settings, entropy=b"test")
        self.num_gpus = num_gpus
        self.load_s = load_s
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.actions = []
        self.after_each_action = lambda action: None

    def pods(self, role=None):
        return [pod for pod in self.of_kind("Pod") if not is_terminating(pod) and role in (None, role_of(pod))]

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
        for pod in self.of_kind("Pod"):
            if is_terminating(pod) and seconds_since(pod["metadata"]["deletionTimestamp"], self.now) >= 0:
                del self.objects["Pod", name_of(pod)]
        for pod in self.pods():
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
        elif seconds_since(scheduled["lastTransitionTime"], self.now) >= self.load_s:
            pod["status"] = {"phase": "Running", "conditions": [scheduled, {"type": "Ready", "status": "True"}]}
