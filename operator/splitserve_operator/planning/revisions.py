"""Brings each role's PodSet up to the spec, and freezes the requested revision, with the commits of its weights."""

import re
from collections.abc import Mapping, Sequence

from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.manifests import Manifest, container_status, dig, is_terminating, label_of, name_of
from splitserve_operator.objects.pod_sets import (
    commits_of,
    controller_revision,
    declared_replicas,
    pod_set,
    revision_of,
)
from splitserve_operator.objects.resolver import RESOLVER, resolver_pod
from splitserve_operator.objects.service import Service
from splitserve_operator.planning.actions import Action, Apply, Create, Delete
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem, diagnose
from splitserve_operator.planning.rollout import REPLACEMENT_BACKOFF_S, Rollout
from splitserve_operator.planning.workers import Worker
from splitserve_operator.resource.spec import WORKER_ROLES, Part, WorkerRole

_COMMIT = re.compile("[0-9a-f]{40}")


class _Pin:
    """The commit that a hub branch or tag stands for in the requested revisions, or the pod that finds it."""

    def __init__(self, service: Service, observed: Observed, part: Part, frozen: Sequence[Manifest | None]) -> None:
        self._observed = observed
        self._part = part
        # Roles pair only if their weights are the same, so one that is edited alone keeps the other's commit.
        self._commits = list(dict.fromkeys(filter(None, (commits_of(each).get(part) for each in frozen))))
        self.commit: str | None = next(iter(self._commits), None)
        self.wanted = None if self.commit else resolver_pod(service, service.spec.model.parts[part])
        self.resolver = self.wanted and observed.child(service.resource, "Pod", name_of(self.wanted))
        ended = dig(container_status(self.resolver or {}), "state", "terminated", default={})
        if ended.get("exitCode") == 0:
            self.commit = ended.get("message", "").strip() or None

    @property
    def problem(self) -> Problem | None:
        if len(self._commits) > 1:  # after one role was reverted, in a rollout that began when the branch had moved
            cause = f"prefill has the commit {self._commits[0]} and decode {self._commits[1]}, so no KV can move"
            return Problem("CommitsDiffer", f"{cause}; set spec.{self._part}.revision to one of them", patience_s=0)
        if self.commit or not self.resolver:
            return None
        subject = self._part.rpartition(".")[2]
        waiting = Problem("ResolvingModel", f"pod {name_of(self.resolver)} asks the hub for the {subject}'s commit")
        return diagnose(self.resolver, self._observed.of_kind("Event")) or waiting

    def keeps(self, pod: Manifest) -> bool:
        if pod is not self.resolver:
            return False
        resolver = Worker([pod])
        return bool(self.commit) or not resolver.is_dead or resolver.age_s(self._observed.now) < REPLACEMENT_BACKOFF_S


class Revisions:
    """What a valid spec asks of the PodSets and their ControllerRevisions. `Rollout` then moves the pods."""

    def __init__(self, service: Service, observed: Observed, rollouts: Mapping[WorkerRole, Rollout]) -> None:
        self._service = service
        self._observed = observed
        self._rollouts = rollouts
        frozen = [
            rollouts[role].revisions.get(revision_of(service, role)) for role in service.spec.roles if role in rollouts
        ]
        self._pins = {
            part: _Pin(service, observed, part, frozen)
            for part, weights in service.spec.model.parts.items()
            if weights.scheme == "hf" and not _COMMIT.fullmatch(weights.revision or "")
        }

    @property
    def problem(self) -> Problem | None:
        return next(filter(None, (pin.problem for pin in self._pins.values())), None)

    def actions(self) -> list[Action]:
        actions = self._resolver_actions()
        for role in WORKER_ROLES:
            rollout = self._rollouts.get(role)
            if role in self._service.spec.roles:
                actions += self._role_actions(role, rollout)
            elif rollout:
                actions.append(Delete(rollout.pod_set))
        return actions

    def _resolver_actions(self) -> list[Action]:
        pods = self._observed.children(self._service.resource, "Pod")
        resolvers = [pod for pod in pods if label_of(pod, ROLE_LABEL) == RESOLVER and not is_terminating(pod)]
        pins = self._pins.values()
        actions: list[Action] = [Delete(pod) for pod in resolvers if not any(pin.keeps(pod) for pin in pins)]
        missing = {name_of(pin.wanted): pin.wanted for pin in pins if pin.wanted and not pin.resolver}
        return [*actions, *map(Create, missing.values())]

    def _role_actions(self, role: WorkerRole, rollout: Rollout | None) -> list[Action]:
        if rollout is None:
            return [Apply(pod_set(self._service, role, None), "missing")]
        existing = rollout.pod_set
        desired = pod_set(self._service, role, existing)
        if desired["spec"] != existing["spec"] or declared_replicas(desired) != declared_replicas(existing):
            # If someone scales in between, this fails instead of undoing it.
            desired["metadata"]["resourceVersion"] = existing["metadata"]["resourceVersion"]
            return [Apply(desired, "outdated")]

        number = 1 + max((revision["revision"] for revision in rollout.revisions.values()), default=0)
        frozen = rollout.revisions.get(rollout.requested)
        if frozen is None:
            commits = {part: pin.commit for part, pin in self._pins.items() if pin.commit}
            if len(commits) < len(self._pins):
                return []
            return [Create(controller_revision(self._service, role, existing, number, commits))]
        if rollout.has_never_worked:
            # Freezing protects workers that serve. It must not keep a wrong default image after the chart is mended.
            rendered = controller_revision(self._service, role, existing, number, commits_of(frozen))
            if frozen["data"] != rendered["data"]:
                return [*(each for worker in rollout.new_workers for each in worker.deletions()), Delete(frozen)]
        return []
