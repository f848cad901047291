"""A worker, as the rollout sees it: one pod, or a group of pods that stand and fall together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property

from kubernetes.utils import parse_quantity

from splitserve.protocol.service import REVISION_LABEL
from splitserve_operator.manifests import (
    Manifest,
    condition_of,
    has_condition,
    has_ended,
    label_of,
    name_of,
    seconds_since,
)
from splitserve_operator.objects.groups import (
    GROUP_LABEL,
    GROUP_SIZE_LABEL,
    NODE_RANK_LABEL,
    size_label,
    topology_key_of,
    users_affinity,
)
from splitserve_operator.objects.workers import INCARNATION_LABEL, SLOT_LABEL
from splitserve_operator.planning.actions import Action, Delete
from splitserve_operator.planning.problems import Problem, why_unschedulable

# What the rest of a group shows when one of its pods is in any other trouble.
_ECHOES = ("Crashed", "ProgressDeadlineExceeded")


@dataclass(frozen=True, eq=False)
class Worker:
    pods: Sequence[Manifest]  # by node rank, without those that are terminating
    problems: Sequence[Problem] = ()

    @property
    def name(self) -> str:
        return worker_name(self.pods[0])

    @cached_property
    def revision(self) -> str:
        return label_of(self.pods[0], REVISION_LABEL)

    @property
    def slot(self) -> int:
        return number_label(self.pods[0], SLOT_LABEL)

    @property
    def incarnation(self) -> int:
        return number_label(self.pods[0], INCARNATION_LABEL)

    @property
    def size(self) -> int:
        return size_label(self.pods[0], GROUP_SIZE_LABEL)

    @property
    def is_whole(self) -> bool:
        return len(self.pods) == self.size

    @property
    def problem(self) -> Problem | None:
        return min(self.problems, key=lambda each: (each.reason in _ECHOES, each.patience_s), default=None)

    @property
    def is_dead(self) -> bool:
        """The kubelet restarts a container that crashed, but never a pod that it evicted or refused."""
        return any(map(has_ended, self.pods))

    @cached_property
    def is_ready(self) -> bool:
        return self.is_whole and not self.is_dead and all(has_condition(pod, "Ready") for pod in self.pods)

    @property
    def num_placed(self) -> int:
        return sum(has_condition(pod, "PodScheduled") for pod in self.pods)

    @property
    def is_scheduled(self) -> bool:
        return self.num_placed == self.size

    @property
    def has_lost_its_ports(self) -> bool:
        """On a node's own network, to another pod or to any other process. A new pod draws other ports."""
        messages = " ".join(each.message for each in self.problems) if self.pods[0]["spec"].get("hostNetwork") else ""
        return "didn't have free ports" in messages or "Address already in use" in messages

    def deletions(self) -> list[Action]:
        return [Delete(pod) for pod in self.pods]

    def age_s(self, now: datetime) -> float:
        return seconds_since(self.pods[0]["metadata"]["creationTimestamp"], now)

    def is_failing(self, now: datetime) -> bool:
        """Not a pod that waits for a place, since another pod made in its stead could take that very place."""
        return (
            self.problem is not None
            and self.problem.reason not in ("Unschedulable", "Queued")
            and self.age_s(now) >= self.problem.patience_s
        )

    def unschedulable_s(self, now: datetime) -> float:
        return max((seconds_since(each["lastTransitionTime"], now) for each in self._refusals()), default=0)

    def needs_place_of(self, other: "Worker") -> bool:
        """Whether this worker does not fit, and would where `other` is. A mistyped request must not cost a worker."""
        key = topology_key_of(self.pods[0])
        # A pod that has a node ties the others to its domain, and nothing here says that `other` is in that one.
        if key and (self.num_placed or (other.size > 1 and topology_key_of(other.pods[0]) != key)):
            return False
        return self.would_fit_for([other])

    def would_fit_for(self, others: Iterable["Worker"]) -> bool:
        """Whether the places that `others` hold would do for all its pods that have none."""
        messages = " ".join(map(why_unschedulable, self._refusals()))
        scarce = set(re.findall(r"Insufficient ([\w./-]*\w)", messages))
        return bool(scarce) and self.size - self.num_placed <= sum(
            other.num_placed * _num_fitting(self.pods[0], other.pods[0], scarce) for other in others
        )

    def _refusals(self) -> list[Manifest]:
        conditions = (condition_of(pod, "PodScheduled") for pod in self.pods)
        return [each for each in conditions if each.get("reason") == "Unschedulable"]


def worker_name(pod: Manifest) -> str:
    return label_of(pod, GROUP_LABEL) or name_of(pod)


def by_worker(pods: Iterable[Manifest]) -> list[list[Manifest]]:
    groups = defaultdict(list)
    for pod in pods:
        groups[worker_name(pod)].append(pod)
    return [sorted(group, key=lambda pod: number_label(pod, NODE_RANK_LABEL)) for group in groups.values()]


def number_label(pod: Manifest, label: str) -> int:
    """-1 for a label that someone removed or overwrote."""
    text = label_of(pod, label)
    return int(text) if text.isdecimal() else -1


def _num_fitting(pod: Manifest, other: Manifest, scarce: set[str]) -> int:
    """How many like `pod` could run where `other` does."""
    ours, theirs = pod["spec"], other["spec"]
    may_run_there = (
        users_affinity(pod) == users_affinity(other)
        and ours.get("nodeSelector", {}).items() <= theirs.get("nodeSelector", {}).items()
        and all(toleration in ours.get("tolerations", []) for toleration in theirs.get("tolerations", []))
    )
    counts = (int(_request(other, each) // wanted) for each in scarce if (wanted := _request(pod, each)))
    return min(counts, default=1) if may_run_there else 0


def _request(pod: Manifest, resource: str) -> Decimal:
    resources = pod["spec"]["containers"][0].get("resources", {})
    return Decimal(parse_quantity((resources.get("limits", {}) | resources.get("requests", {})).get(resource, 0)))
