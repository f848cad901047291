"""Explains why a pod does not serve, in words that spare its owner a look at the logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from splitserve.credentials import hide_credentials
from splitserve_operator.manifests import (
    Manifest,
    condition_of,
    container_status,
    dig,
    has_condition,
    name_of,
    seconds_since,
)
from splitserve_operator.resource.schema import seconds_of

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_PATIENCE_S = 30.0
EVENT_REASONS = ("FailedMount", "Pulling")


@dataclass(frozen=True)
class Problem:
    """Why a service is not Ready. It is Reconciling at first, and Stalled once this has lasted `patience_s`."""

    reason: str
    message: str
    patience_s: float = math.inf


def diagnose(pod: Manifest, events: Sequence[Manifest]) -> Problem | None:
    """None for a pod that serves or is simply starting."""
    if has_condition(pod, "Ready"):
        return None
    name, status = name_of(pod), pod.get("status", {})
    container = _container_to_blame(pod)
    waiting = dig(container, "state", "waiting", default={})
    scheduling = condition_of(pod, "PodScheduled")

    if status.get("phase") == "Failed" and status.get("reason"):
        return Problem("PodFailed", f"pod {name} failed ({status['reason']}): {status.get('message', '')}")
    if scheduling.get("reason") == "Unschedulable":
        return Problem("Unschedulable", f"pod {name} fits on no node: {why_unschedulable(scheduling)}", _PATIENCE_S)
    if scheduling.get("reason") == "SchedulingGated":
        gates = ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", []))
        return Problem("Queued", f"pod {name} waits to be admitted by {gates}")
    if pod["spec"].get("nodeName") and _is_node_lost(pod):
        return Problem("NodeLost", f"pod {name} is on {pod['spec']['nodeName']}, which has stopped answering")
    if waiting.get("reason") in _PULL_FAILURES:
        advice = "check spec.runtime.image and spec.runtime.imagePullSecrets"
        cause = waiting.get("message", waiting["reason"])
        return Problem("ImagePullFailed", f"pod {name} cannot pull {container['image']}; {advice}: {cause}", 0)
    if waiting.get("reason") in _START_FAILURES:
        return Problem("ContainerNotStarted", f"pod {name} cannot start: {waiting.get('message')}", 0)
    if ended := dig(container, "state", "terminated") or dig(container, "lastState", "terminated"):
        num_crashes = container.get("restartCount", 0) + ("running" not in container["state"])
        return _crash(name, ended, patience_s=0 if num_crashes > 1 else math.inf)
    if status.get("phase") == "Pending":
        return _mount_failure(pod, events)
    return None


def overdue(pod: Manifest, deadline: str, now: datetime) -> Problem | None:
    """For a pod that has had a node, and has not been ready, for that long."""
    if not has_condition(pod, "PodScheduled") or has_condition(pod, "Ready"):
        return None
    since = max(dig(condition_of(pod, each), "lastTransitionTime", default="") for each in ("PodScheduled", "Ready"))
    if seconds_since(since, now) < seconds_of(deadline):
        return None
    advice = "its log shows how far it is; if it only needs longer, raise spec.rollout.progressDeadline"
    return Problem("ProgressDeadlineExceeded", f"pod {name_of(pod)} is not ready after {deadline}; {advice}", 0)


def why_unschedulable(condition: Manifest) -> str:
    """The scheduler's message, without its account of what preempting other pods would do."""
    return str(condition.get("message", "")).partition(" preemption:")[0]


def _container_to_blame(pod: Manifest) -> Manifest:
    """Ours, unless one that a patch has added keeps it from starting or the pod from being ready."""
    own, status = container_status(pod), pod.get("status", {})
    if own.get("ready"):
        return next((each for each in status["containerStatuses"] if not each.get("ready")), own)
    return next((each for each in status.get("initContainerStatuses", []) if not each.get("ready")), own)


def _is_node_lost(pod: Manifest) -> bool:
    """Only the node controller marks a pod as not ready without a word about its containers."""
    ready = condition_of(pod, "Ready")
    return ready.get("status") == "False" and not ready.get("reason") and has_condition(pod, "ContainersReady")


def _crash(pod_name: str, ended: Manifest, patience_s: float) -> Problem:
    if ended.get("reason") == "OOMKilled":
        advice = "raise pod.resources.limits.memory, or lower the option mem-fraction-static"
        return Problem("OutOfMemory", f"pod {pod_name} was killed for lack of memory; {advice}", patience_s)
    last_line = hide_credentials((ended.get("message", "").strip() or "it logged nothing").splitlines()[-1])
    return Problem("Crashed", f"pod {pod_name} exited with code {ended['exitCode']}: {last_line}", patience_s)


def _mount_failure(pod: Manifest, events: Sequence[Manifest]) -> Problem | None:
    """A missing Secret or host path shows only in Events: the pod's own status says ContainerCreating."""
    own = [event for event in events if dig(event, "involvedObject", "uid") == pod["metadata"]["uid"]]
    # The Event outlives the failure, and a large image takes minutes. The kubelet pulls only once all is mounted.
    if not own or any(event["reason"] == "Pulling" for event in own):
        return None
    latest = max(own, key=lambda event: dig(event, "lastTimestamp", default=""))
    return Problem("MountFailed", f"pod {name_of(pod)} cannot mount a volume: {latest['message']}", _PATIENCE_S)
