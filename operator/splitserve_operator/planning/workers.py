"""A worker's pod, as the rollout sees it."""

import re
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from kubernetes.utils import parse_quantity

from splitserve.protocol.service import REVISION_LABEL
from splitserve_operator.manifests import Manifest, condition_of, dig, label_of, seconds_since
from splitserve_operator.objects.workers import INCARNATION_LABEL, SLOT_LABEL
from splitserve_operator.planning.problems import Problem


@dataclass(frozen=True, eq=False)
class Worker:
    pod: Manifest
    problem: Problem | None

    @property
    def revision(self) -> str:
        return label_of(self.pod, REVISION_LABEL)

    @property
    def slot(self) -> int:
        return number_label(self.pod, SLOT_LABEL)

    @property
    def incarnation(self) -> int:
        return number_label(self.pod, INCARNATION_LABEL)

    @property
    def is_dead(self) -> bool:
        """The kubelet restarts a container that crashed, but never a pod that it evicted or refused."""
        return dig(self.pod, "status", "phase") in ("Failed", "Succeeded")

    @property
    def is_ready(self) -> bool:
        return not self.is_dead and condition_of(self.pod, "Ready").get("status") == "True"

    @property
    def is_scheduled(self) -> bool:
        return condition_of(self.pod, "PodScheduled").get("status") == "True"

    @property
    def has_lost_its_ports(self) -> bool:
        """On a node's own network, to another pod or to any other process. A new pod draws other ports."""
        message = self.problem.message if self.problem and self.pod["spec"].get("hostNetwork") else ""
        return "didn't have free ports" in message or "Address already in use" in message

    def age_s(self, now: datetime) -> float:
        return seconds_since(self.pod["metadata"]["creationTimestamp"], now)

    def is_failing(self, now: datetime) -> bool:
        """Not a pod that waits for a place, since another pod made in its stead could take that very place."""
        return (
            self.problem is not None
            and self.problem.reason not in ("Unschedulable", "Queued")
            and self.age_s(now) >= self.problem.patience_s
        )

    def unschedulable_s(self, now: datetime) -> float:
        scheduling = condition_of(self.pod, "PodScheduled")
        return (
            seconds_since(scheduling["lastTransitionTime"], now) if scheduling.get("reason") == "Unschedulable" else 0
        )

    def needs_place_of(self, other: "Worker") -> bool:
        """Whether this pod fits nowhere, and would fit where `other` is. A mistyped request must not cost a pod."""
        message = condition_of(self.pod, "PodScheduled").get("message", "").partition(" preemption:")[0]
        scarce = re.findall(r"Insufficient ([\w./-]*\w)", message)
        ours, theirs = self.pod["spec"], other.pod["spec"]
        return (
            bool(scarce)
            and other.is_scheduled
            and ours.get("affinity") == theirs.get("affinity")
            and ours.get("nodeSelector", {}).items() <= theirs.get("nodeSelector", {}).items()
            and all(toleration in ours.get("tolerations", []) for toleration in theirs.get("tolerations", []))
            and all(self._request(resource) <= other._request(resource) for resource in scarce)
        )

    def _request(self, resource: str) -> Decimal:
        resources = self.pod["spec"]["containers"][0].get("resources", {})
        return Decimal(parse_quantity((resources.get("limits", {}) | resources.get("requests", {})).get(resource, 0)))


def number_label(pod: Manifest, label: str) -> int:
    """-1 for a label that someone removed or overwrote."""
    text = label_of(pod, label)
    return int(text) if text.isdecimal() else -1
