"""An InferenceService's status, by kstatus's conventions: Reconciling or Stalled is there only while it is true."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.manifests import (
    Manifest,
    condition_of,
    dig,
    has_condition,
    has_ended,
    is_terminating,
    label_of,
    name_of,
    seconds_since,
    timestamp,
)
from splitserve_operator.objects.router import ROUTER, service_url
from splitserve_operator.objects.service import part_name
from splitserve_operator.objects.template import HTTP_PORT
from splitserve_operator.planning.adapters import adapter_problems
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem, diagnose
from splitserve_operator.planning.rollout import Rollout
from splitserve_operator.planning.room import is_blocked
from splitserve_operator.planning.trial import Trial
from splitserve_operator.resource.status import Condition, Counts, ServiceStatus, TransportStatus

_MAX_MESSAGE_CHARS = 1000
_MAX_NAME_CHARS = 32
_MAX_TRANSPORTS = 8
_ROUTER_PATIENCE_S = 60


@dataclass(frozen=True)
class Findings:
    rollouts: Sequence[Rollout]
    trial: Trial
    spec_problem: Problem | None  # the spec is invalid or not yet applied, so the pods say nothing about it
    other_problem: Problem | None
    is_idle: bool
    needs_reports: bool


def service_status(resource: Manifest, observed: Observed, findings: Findings) -> Manifest:
    deployment = observed.child(resource, "Deployment", part_name(name_of(resource), ROUTER))
    endpoint = observed.child(resource, "Service", name_of(resource))
    counts = {rollout.role: _worker_counts(rollout) for rollout in findings.rollouts}
    router = _router_counts(deployment) if deployment else None
    problem = findings.spec_problem or min(
        _problems(observed, findings, deployment or {}), key=lambda each: each.patience_s, default=None
    )
    can_wake = any(each.spec.idle and each.is_elastic for each in findings.rollouts) and not any(
        worker.problem for each in findings.rollouts for worker in each.new_workers
    )
    outage = _outage(router, has_worker=can_wake or any(each.ready_replicas for each in counts.values()))
    return ServiceStatus(
        observed_generation=resource["metadata"]["generation"],
        conditions=_conditions(resource, observed.now, outage, problem, is_idle=findings.is_idle),
        url=service_url(endpoint) if endpoint else None,
        prefill=counts.get("prefill"),
        decode=counts.get("decode"),
        router=router,
        revisions=list(findings.trial.revisions()),
        canary=findings.trial.canary,
        transports=_transports(resource, observed) if "prefill" in counts else [],
        idle=findings.is_idle,
    ).to_json()


def _transports(resource: Manifest, observed: Observed) -> list[TransportStatus]:
    """The last known ones stand while no engine has anything to tell."""
    seen = dict(sorted(item for report in observed.reports.latest for item in report.transports.items()))
    current = [
        TransportStatus(name=name[:_MAX_NAME_CHARS], reason=reason[:_MAX_MESSAGE_CHARS] or "it is the first choice")
        for name, reason in list(seen.items())[:_MAX_TRANSPORTS]
    ]
    return current or ServiceStatus.model_validate(resource.get("status", {})).transports


def _worker_counts(rollout: Rollout) -> Counts:
    num_ready = sum(slot.serves for slot in rollout.slots)
    return _counts(len(rollout.slots), num_ready, rollout.num_updated)


def _router_counts(deployment: Manifest) -> Counts:
    status = deployment.get("status", {})
    return _counts(deployment["spec"]["replicas"], status.get("readyReplicas", 0), status.get("updatedReplicas", 0))


def _counts(wanted: int, ready: int, updated: int) -> Counts:
    return Counts(replicas=wanted, ready_replicas=ready, updated_replicas=updated, summary=f"{ready}/{wanted}")


def _outage(router: Counts | None, *, has_worker: bool) -> Problem | None:
    if not has_worker:
        return Problem("NoWorker", "no worker is ready")
    if not router or not router.ready_replicas:
        return Problem("NoRouter", "no router is ready")
    return None


def _problems(observed: Observed, findings: Findings, deployment: Manifest) -> Iterator[Problem]:
    """All that keeps the service from being Ready. Of equally urgent ones, the more telling comes first."""
    rollouts = findings.rollouts
    if rejection := findings.trial.rejection:
        yield rejection
    is_in_motion = any(rollout.is_in_motion and rollout.is_replacing for rollout in rollouts)
    for rollout in rollouts:
        for problem in (worker.problem for worker in rollout.new_workers if worker.problem):
            is_held_back = is_in_motion or (rollout.is_replacing and is_blocked(rollout, rollouts, observed.now))
            is_waiting_its_turn = is_held_back and problem.reason == "Unschedulable"
            yield Problem("WaitingForRoom", problem.message) if is_waiting_its_turn else problem
    for pod in observed.of_kind("Pod"):
        is_router = label_of(pod, ROLE_LABEL) == ROUTER
        # A Deployment replaces a failed pod and leaves it lying there.
        is_live = not (is_terminating(pod) or has_ended(pod))
        if is_router and is_live and (trouble := diagnose(pod, observed.of_kind("Event"))):
            yield trouble
    if has_condition(deployment, "ReplicaFailure"):
        cause = condition_of(deployment, "ReplicaFailure").get("message")
        yield Problem("Refused", f"the router's pods cannot be created: {cause}", 0)
    if findings.other_problem:
        yield findings.other_problem
    yield from adapter_problems(observed, rollouts)
    if (
        findings.needs_reports
        and observed.reports.failure
        and not observed.reports.latest
        and _is_rolled_out(deployment)
    ):
        advice = f"let the operator's pods reach port {HTTP_PORT} of the routers"
        yield Problem("RouterUnreachable", f"{observed.reports.failure}; {advice}", _ROUTER_PATIENCE_S)

    yield from findings.trial.problems()
    for rollout in rollouts:
        if not (rollout.is_complete or rollout.is_elastic):
            num_done = sum(slot.is_done for slot in rollout.slots)
            progress = (
                f"{num_done} of {len(rollout.slots)} {rollout.role} workers of revision {rollout.target} are ready"
            )
            yield Problem("RollingOut" if rollout.is_replacing else "Starting", progress)
    # A new router is not ready until it has seen a worker, or that the service is idle.
    if any(rollout.spec.replicas for rollout in rollouts) and not _is_rolled_out(deployment):
        yield Problem("Starting", "waiting for the routers")


def _is_rolled_out(deployment: Manifest) -> bool:
    status = deployment.get("status", {})
    return status.get("observedGeneration", -1) == dig(deployment, "metadata", "generation") and all(
        status.get(count) == deployment["spec"]["replicas"]
        for count in ("replicas", "updatedReplicas", "readyReplicas")
    )


def _conditions(
    resource: Manifest, now: datetime, outage: Problem | None, problem: Problem | None, *, is_idle: bool
) -> list[Condition]:
    def condition(condition_type: str, is_true: bool, cause: Problem) -> Condition:
        previous = condition_of(resource, condition_type)
        is_unchanged = previous.get("status") == str(is_true)
        if condition_type == "Reconciling":  # its time is how long this one problem has lasted
            is_unchanged = _continues(previous, cause, resource)
        return Condition(
            type=condition_type,
            status="True" if is_true else "False",
            reason=cause.reason,
            message=cause.message[:_MAX_MESSAGE_CHARS],
            last_transition_time=previous["lastTransitionTime"] if is_unchanged else timestamp(now),
            observed_generation=resource["metadata"]["generation"],
        )

    rest = (
        Problem("Idle", "the next request starts the workers")
        if is_idle
        else Problem("Complete", "all pods run the requested revision")
    )
    conditions = [
        condition("Available", not outage, outage or Problem("Serving", "the service takes requests")),
        condition("Ready", not problem, problem or rest),
    ]
    if problem:
        conditions.append(
            condition("Stalled" if _has_stalled(resource, now, problem) else "Reconciling", True, problem)
        )
    return conditions


def _has_stalled(resource: Manifest, now: datetime, problem: Problem) -> bool:
    if _continues(condition_of(resource, "Stalled"), problem, resource):
        return True
    reconciling = condition_of(resource, "Reconciling")
    lasted_s = (
        seconds_since(reconciling["lastTransitionTime"], now) if _continues(reconciling, problem, resource) else 0
    )
    return lasted_s >= problem.patience_s


def _continues(previous: Manifest, problem: Problem, resource: Manifest) -> bool:
    is_same_spec = previous.get("observedGeneration") == resource["metadata"]["generation"]
    return bool(is_same_spec and previous["reason"] == problem.reason)
