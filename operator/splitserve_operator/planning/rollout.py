"""Brings each PodSet's pods to its count and its revision, without giving up a pod that serves before it must.

A PodSet has slots 0 to n-1, which give the DP ranks. Each slot holds at most a worker of the requested revision and an
older one, which goes once the new one is Ready and has its traffic. A worker may be a group of pods, and all that is
said here of a pod then holds of the group. This reads nothing of the service's spec, so it goes on replacing dead pods
while that is invalid.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from splitserve.protocol.service import FOLLOWER_LABEL, REVISION_LABEL, ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import (
    Manifest,
    dig,
    is_owned_by,
    is_terminating,
    label_of,
    name_of,
    seconds_since,
    timestamp,
)
from splitserve_operator.objects.groups import DP_SIZE_LABEL, GROUP_SIZE_LABEL, size_label
from splitserve_operator.objects.secret import SECRET_UID_ANNOTATION
from splitserve_operator.objects.service import selector_for
from splitserve_operator.objects.workers import INCARNATION_LABEL, worker_pods
from splitserve_operator.planning.actions import Action, Create, Delete, SetStatus
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import diagnose, overdue
from splitserve_operator.planning.standing import Standing
from splitserve_operator.planning.workers import Worker, by_worker, number_label, worker_name
from splitserve_operator.resource.rules import Autoscaling, DecodeScaling, PrefillScaling
from splitserve_operator.resource.spec import PodSetSpec, WorkerRole
from splitserve_operator.resource.status import PodSetStatus

# A dead pod keeps its slot until it is this old, so that one which dies at once is not remade in a tight loop.
REPLACEMENT_BACKOFF_S = 10.0


@dataclass(frozen=True)
class Slot:
    index: int
    new: Worker | None
    old: Worker | None

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in (self.new, self.old) if worker]

    @property
    def serves(self) -> bool:
        return any(worker.is_ready for worker in self.workers)

    @property
    def is_done(self) -> bool:
        return self.new is not None and self.new.is_ready


class Rollout:
    """One PodSet and its pods, sorted into slots."""

    def __init__(
        self, pod_set: Manifest, observed: Observed, secret_uid: str, standing: Standing, *, is_paused: bool
    ) -> None:
        self.pod_set = pod_set
        self.role = cast(WorkerRole, label_of(pod_set, ROLE_LABEL))
        self.spec = PodSetSpec.model_validate(pod_set["spec"])
        self.requested = self.spec.revision
        self._observed = observed
        self._secret_uid = secret_uid
        self._standing = standing
        self._is_paused = is_paused
        self._stored_status = PodSetStatus.model_validate(pod_set.get("status", {}))
        self.revisions = {
            label_of(revision, REVISION_LABEL): revision
            for revision in observed.children(pod_set, "ControllerRevision")
        }
        self.fallback = self._find_fallback()  # which a revision that has failed is rolled back to
        is_rejected = standing.is_rejected and not self._standing.is_trusted(self.requested)
        self.target = self.fallback if self.fallback and is_rejected else self.requested
        pods = observed.children(pod_set, "Pod")
        self._workers = [self._examine(group) for group in by_worker(pod for pod in pods if not is_terminating(pod))]
        leaving = [pod for pod in pods if is_terminating(pod)]
        # The timestamp is the pod's deadline. One that is past it is stuck on a dead node, and nothing waits for it.
        draining = [pod for pod in leaving if seconds_since(pod["metadata"]["deletionTimestamp"], observed.now) < 0]
        self._num_draining = len(set(map(worker_name, draining)) - {worker.name for worker in self._workers})
        self._unfinished = self._find_unfinished(leaving)
        self._has_trusted = any(each.is_ready and self._standing.is_trusted(each.revision) for each in self._workers)
        self._num_slots = 0 if standing.is_idle else self.spec.replicas
        usable = sorted(filter(self._is_usable, self._workers), key=lambda each: (not each.is_ready, each.incarnation))
        self.slots = self._without_retirees([self._fill_slot(index, usable) for index in range(self._num_slots)])

    @property
    def autoscaling(self) -> Autoscaling | None:
        model = PrefillScaling if self.role == "prefill" else DecodeScaling
        return None if self.spec.autoscaling is None else model.model_validate(self.spec.autoscaling)

    @property
    def dp_size(self) -> int:
        return size_label(self.revisions.get(self.target), DP_SIZE_LABEL)

    @property
    def sizes_to_protect(self) -> Iterator[int]:
        """The number of pods in each worker that serves, and in one for each slot that has none."""
        largest = max((size_label(each, GROUP_SIZE_LABEL) for each in self.revisions.values()), default=1)
        for slot in self.slots:
            yield from [worker.size for worker in slot.workers if worker.is_ready] or [largest]

    @property
    def is_elastic(self) -> bool:
        """Whether pods that come and go are just its daily life."""
        return self.proven_revision == self.requested and bool(self.spec.autoscaling or self.spec.idle)

    @property
    def is_on_trial(self) -> bool:
        return self._num_slots > 0 and not self._standing.is_trusted(self.target)

    @property
    def is_untested(self) -> bool:
        return self._standing.phase_of(self.target) == "Untested"

    @property
    def has_never_worked(self) -> bool:
        is_failing = all(worker.problem for worker in self.new_workers)
        return is_failing and self.target == self.requested != self.proven_revision

    @property
    def trusted_workers(self) -> list[Worker]:
        return [worker for slot in self.slots for worker in slot.workers if self._standing.is_trusted(worker.revision)]

    def num_ready(self, revision: str) -> int:
        return sum(worker.is_ready and worker.revision == revision for slot in self.slots for worker in slot.workers)

    @property
    def num_updated(self) -> int:
        return len(self.new_workers) if self.target == self.requested else 0

    @property
    def new_workers(self) -> list[Worker]:
        return [slot.new for slot in self.slots if slot.new]

    @property
    def is_complete(self) -> bool:
        is_filled = all(slot.is_done for slot in self.slots) and len(self._workers) == len(self.slots)
        return is_filled and not self.is_on_trial

    @property
    def is_midway(self) -> bool:
        """Whether some slot still waits for its turn."""
        return any(slot.old and (not slot.new or self._standing.canary) for slot in self.slots)

    @property
    def is_in_motion(self) -> bool:
        """Whether some pod is leaving or arriving, after which there may be room that there is not now."""
        is_leaving = self._num_draining > 0 or any(worker.slot >= self._num_slots for worker in self._workers)
        return is_leaving or any(worker.is_scheduled and not worker.is_ready for worker in self.new_workers)

    @property
    def settled_since(self) -> str | None:
        if self.is_in_motion or self._standing.is_idle:
            return None
        return self._stored_status.settled_since or timestamp(self._observed.now)

    @property
    def is_replacing(self) -> bool:
        """Whether old pods are giving way, as opposed to a first start."""
        return self._num_draining > 0 or self._stored_status.proven_revision not in (None, self.target)

    @property
    def proven_revision(self) -> str | None:
        is_proven = self.slots and not self.is_on_trial and all(slot.is_done for slot in self.slots)
        return self.target if is_proven else self._stored_status.proven_revision

    def actions(self) -> list[Action]:
        kept = {worker for slot in self.slots for worker in slot.workers}
        in_use = {self.requested, self.fallback, self.proven_revision, *(worker.revision for worker in self._workers)}
        actions: list[Action] = [each for worker in self._workers if worker not in kept for each in worker.deletions()]
        actions += [Delete(manifest) for revision, manifest in self.revisions.items() if revision not in in_use]
        for worker in (each for each in self._unfinished if each in kept):
            pods = self._pods_of(self.revisions[worker.revision], worker.slot, worker.incarnation)
            made = set(map(name_of, worker.pods))
            actions += [Create(pod) for pod in pods if name_of(pod) not in made]
        last_incarnation = max([self._last_incarnation(), *(each.incarnation for each in self._unfinished)])
        for incarnation, (slot, revision) in enumerate(self._pods_to_make(), start=last_incarnation + 1):
            actions += map(Create, self._pods_of(revision, slot, incarnation))
        if self.status() != self._stored_status:
            actions.append(SetStatus(self.pod_set, self.status().to_json()))
        return actions

    def status(self) -> PodSetStatus:
        selector = selector_for(label_of(self.pod_set, SERVICE_LABEL), self.role)
        return PodSetStatus(
            observed_generation=self.pod_set["metadata"]["generation"],
            replicas=sum(bool(slot.workers) for slot in self.slots),
            ready_replicas=sum(slot.serves for slot in self.slots),
            updated_replicas=self.num_updated,
            selector=",".join([*(f"{label}={value}" for label, value in selector.items()), f"!{FOLLOWER_LABEL}"]),
            proven_revision=self.proven_revision,
            settled_since=self.settled_since,
            last_incarnation=self._last_incarnation(),
        )

    def _examine(self, pods: list[Manifest]) -> Worker:
        events, deadline = self._observed.of_kind("Event"), self._standing.rules.progress_deadline
        problems = (diagnose(pod, events) or overdue(pod, deadline, self._observed.now) for pod in pods)
        return Worker(pods, [problem for problem in problems if problem])

    def _find_unfinished(self, leaving: list[Manifest]) -> list[Worker]:
        """Groups whose pods have not all been made yet. One that has been whole, and has lost a pod, is lost."""
        last_whole, broken = self._stored_status.last_incarnation or 0, set(map(worker_name, leaving))
        return [
            each
            for each in self._workers
            if not each.is_whole
            and each.incarnation > last_whole
            and each.name not in broken
            and each.revision in self.revisions
        ]

    def _pods_of(self, revision: Manifest, slot: int, incarnation: int) -> list[Manifest]:
        return worker_pods(self.pod_set, revision, slot=slot, incarnation=incarnation, secret_uid=self._secret_uid)

    def _find_fallback(self) -> str | None:
        """The last revision that served in every slot, or failing that the last accepted one."""
        by_age = sorted(self.revisions, key=lambda revision: self.revisions[revision]["revision"])
        accepted = [each for each in by_age if each != self.requested and self._standing.phase_of(each) == "Accepted"]
        best = self._stored_status.proven_revision or (accepted[-1] if accepted else None)
        return best if best in accepted else None

    def _is_usable(self, worker: Worker) -> bool:
        if any(dig(pod, "metadata", "annotations", SECRET_UID_ANNOTATION) != self._secret_uid for pod in worker.pods):
            return False
        if not (worker.is_whole or worker in self._unfinished):
            return False
        if (worker.is_dead or worker.has_lost_its_ports) and worker.age_s(self._observed.now) >= REPLACEMENT_BACKOFF_S:
            return False
        if worker.revision in (self.target, self.fallback):
            return True
        # A pod of any other revision is an attempt that a later edit overtook. It stays only if it gets traffic.
        return worker.is_ready and (self._standing.is_trusted(worker.revision) or not self._has_trusted)

    def _fill_slot(self, index: int, best_first: list[Worker]) -> Slot:
        candidates = [worker for worker in best_first if worker.slot == index]
        new = next((worker for worker in candidates if worker.revision == self.target), None)
        old = next((worker for worker in candidates if worker.revision != self.target), None)
        return Slot(index, new, old)

    def _without_retirees(self, slots: list[Slot]) -> list[Slot]:
        num_left = self._num_slots_to_give_up() - sum(bool(slot.new and not slot.old) for slot in slots)
        relieved = [slot.index for slot in slots if slot.is_done and slot.old][: max(num_left, 0)]
        return [Slot(slot.index, slot.new, None) if slot.index in relieved else slot for slot in slots]

    def _num_slots_to_give_up(self) -> int:
        """The old revision keeps the pods for its share of the traffic."""
        if not self.is_on_trial:
            return self._num_slots
        step = self._standing.step
        return self._num_slots * step.traffic // 100 if step and self._standing.canary and not self.is_untested else 0

    def _num_slots_to_take(self) -> int:
        """A revision on trial gets the pods for its share of the traffic, and the other slots stay with the old one."""
        if not (self.is_on_trial and self.fallback):
            return self._num_slots
        if step := self._standing.step:
            return math.ceil(self._num_slots * step.traffic / 100)
        return self._standing.rules.max_surge if self._has_trusted else self._num_slots

    def _pods_to_make(self) -> Iterator[tuple[int, Manifest]]:
        target, fallback = self.revisions.get(self.target), self.revisions.get(self.fallback or "")
        failing = [worker for worker in self.new_workers if worker.is_failing(self._observed.now)]
        is_refused = any(
            is_owned_by(each.manifest, self.pod_set) and label_of(each.manifest, REVISION_LABEL) == self.target
            for each in self._observed.refused
        )
        if (failing or is_refused or target is None) and fallback and fallback is not target:
            # The rollout stands still, and the revision that worked covers the slots that have nothing better.
            for slot in self.slots:
                if not slot.old and (not slot.new or slot.new in failing or (is_refused and not slot.new.is_whole)):
                    yield slot.index, fallback
            return
        if target is None:
            return
        if self._is_paused:
            yield from ((slot.index, fallback or target) for slot in self.slots if not slot.workers)
            return
        # A pod that is on its way out still holds its GPU, so it counts against the surge.
        num_extra_pods = len(self._workers) + self._num_draining - sum(bool(slot.workers) for slot in self.slots)
        num_wanted = self._num_slots_to_take() - len(self.new_workers)
        for slot in sorted((slot for slot in self.slots if not slot.new), key=lambda slot: slot.serves):
            if num_wanted > 0 and (num_extra_pods < self._standing.rules.max_surge or not slot.serves):
                num_extra_pods, num_wanted = num_extra_pods + (slot.old is not None), num_wanted - 1
                yield slot.index, target
            elif fallback and not slot.old:
                yield slot.index, fallback

    def _last_incarnation(self) -> int:
        """Kept in the status too, so that a name is not used again when its pod is already gone."""
        pods = [pod for pod in self._observed.of_kind("Pod") if label_of(pod, ROLE_LABEL) == self.role]
        unfinished = {worker.name for worker in self._unfinished}
        numbers = [number_label(pod, INCARNATION_LABEL) for pod in pods if worker_name(pod) not in unfinished]
        return max([self._stored_status.last_incarnation or 0, *numbers])
