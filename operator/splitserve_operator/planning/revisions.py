"""Brings each role's PodSet up to the spec, and freezes the requested revision, with its model's commit."""

import re
from collections.abc import Mapping

from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.manifests import Manifest, container_status, dig, is_terminating, label_of, name_of
from splitserve_operator.objects.resolver import RESOLVER, resolver_pod
from splitserve_operator.objects.service import Service
from splitserve_operator.objects.workers import controller_revision, declared_replicas, pod_set, revision_of
from splitserve_operator.planning.actions import Action, Apply, Create, Delete
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem, diagnose
from splitserve_operator.planning.rollout import REPLACEMENT_BACKOFF_S, Rollout
from splitserve_operator.planning.workers import Worker
from splitserve_operator.resource.spec import WORKER_ROLES, WorkerRole

_COMMIT = re.compile("[0-9a-f]{40}")


class Revisions:
    def __init__(self, service: Service, observed: Observed, rollouts: Mapping[WorkerRole, Rollout]) -> None:
        self._service = service
        self._observed = observed
        self._rollouts = rollouts
        model = service.spec.model
        self._needs_commit = model.scheme == "hf" and not _COMMIT.fullmatch(model.revision or "")
        # Roles pair only if their weights are the same, so one that is edited alone keeps the other's commit.
        frozen = (
            rollouts[role].revisions.get(revision_of(service, role)) for role in service.spec.roles if role in rollouts
        )
        self._commits = list(dict.fromkeys(filter(None, (dig(each, "data", "commit") for each in frozen))))
        self._commit: str | None = next(iter(self._commits), None)
        self._wanted = resolver_pod(service) if self._needs_commit and self._commit is None else None
        self._resolver = self._wanted and observed.child(service.resource, "Pod", name_of(self._wanted))
        ended = dig(container_status(self._resolver or {}), "state", "terminated", default={})
        if ended.get("exitCode") == 0:
            self._commit = ended.get("message", "").strip() or None

    @property
    def problem(self) -> Problem | None:
        if len(self._commits) > 1:  # after one role was reverted, in a rollout that began when the branch had moved
            cause = f"prefill has the commit {self._commits[0]} and decode {self._commits[1]}, so no KV can move"
            return Problem("CommitsDiffer", f"{cause}; set spec.model.revision to one of them", patience_s=0)
        if self._commit or not self._resolver:
            return None
        waiting = Problem("ResolvingModel", f"pod {name_of(self._resolver)} asks the hub for the model's commit")
        return diagnose(self._resolver, self._observed.of_kind("Event")) or waiting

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
        actions: list[Action] = [Delete(pod) for pod in resolvers if pod is not self._resolver or self._is_spent(pod)]
        return [*actions, Create(self._wanted)] if self._wanted and not self._resolver else actions

    def _is_spent(self, pod: Manifest) -> bool:
        resolver = Worker(pod, None)
        return not self._commit and resolver.is_dead and resolver.age_s(self._observed.now) >= REPLACEMENT_BACKOFF_S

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
            if self._needs_commit and not self._commit:
                return []
            return [Create(controller_revision(self._service, role, existing, number, self._commit))]
        if rollout.has_never_worked:
            # Freezing protects workers that serve. It must not keep a wrong default image after the chart is mended.
            rendered = controller_revision(self._service, role, existing, number, dig(frozen, "data", "commit"))
            if frozen["data"] != rendered["data"]:
                return [*(Delete(worker.pod) for worker in rollout.new_workers), Delete(frozen)]
        return []
