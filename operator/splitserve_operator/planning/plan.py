"""From a resource and what exists, to the next actions and the status.

A plan takes one step. Whoever runs it observes again and asks for the next, so all progress lives in the cluster and
the operator can be killed at any point.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.protocol.service import ROLE_LABEL, ServiceState
from splitserve_operator.manifests import Manifest, dig, is_terminating, label_of, name_of
from splitserve_operator.objects.guards import workers_budget
from splitserve_operator.objects.pod_sets import revision_of
from splitserve_operator.objects.router import state_in, state_map
from splitserve_operator.objects.service import Service, secret_name
from splitserve_operator.planning.actions import Action, Apply
from splitserve_operator.planning.adapters import declared_adapters
from splitserve_operator.planning.drift import converge
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem
from splitserve_operator.planning.revisions import Revisions
from splitserve_operator.planning.rollout import Rollout
from splitserve_operator.planning.room import make_room
from splitserve_operator.planning.scaling import autoscale, is_idle
from splitserve_operator.planning.standing import Standing
from splitserve_operator.planning.status import Findings, service_status
from splitserve_operator.planning.surroundings import missing_api, surrounding_actions
from splitserve_operator.planning.trial import Trial
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings


@dataclass(frozen=True)
class Plan:
    actions: list[Action]
    status: Manifest
    needs_reports: bool = False  # its next step depends on what the routers say


def plan(resource: Manifest, observed: Observed, settings: Settings) -> Plan:
    if is_terminating(resource):
        return Plan([], resource.get("status", {}))  # the garbage collector does the rest
    secret = observed.child(resource, "Secret", secret_name(name_of(resource)))
    secret_uid = secret["metadata"]["uid"] if secret else ""
    pod_sets = [each for each in observed.children(resource, "PodSet") if not is_terminating(each)]
    standing, is_paused = Standing.read(resource, pod_sets), dig(resource, "spec", "paused") is True
    rollouts = [Rollout(each, observed, secret_uid, standing, is_paused=is_paused) for each in pod_sets]
    trial = Trial(standing, rollouts, observed, is_paused=is_paused)

    actions: list[Action] = []
    config_map = observed.child(resource, "ConfigMap", name_of(resource))
    told = state_in(config_map)
    served_name, in_force = told.served_model_name, None
    try:
        service = Service(resource, checked_spec(resource, settings), settings)
    except InvalidResource as error:
        spec_problem: Problem | None = Problem("InvalidSpec", str(error), patience_s=0)
        other_problem = None
    else:
        is_vetted = _is_vetted(service, rollouts, standing)
        actions, spec_problem = _apply_spec(service, observed, rollouts, secret_uid, is_vetted=is_vetted)
        other_problem, in_force = missing_api(service, observed), None if is_paused else service
        served_name = served_name if served_name and (is_paused or not is_vetted) else service.served_model_name
    if observed.refused:
        spec_problem = Problem("Refused", observed.refused[0].message, patience_s=0)

    # From here on only the PodSets count, so traffic, scaling and repairs go on while the spec is paused or invalid.
    if secret and rollouts:
        state = ServiceState(
            served_model_name=served_name,
            trial=trial.for_routers(),
            is_idle=standing.is_idle,
            adapters=declared_adapters(told.adapters, in_force, rollouts),
        )
        budget = workers_budget(resource, [size for rollout in rollouts for size in rollout.sizes_to_protect])
        actions = [
            *converge(state_map(resource, state), config_map),
            *converge(budget, observed.child(resource, budget["kind"], name_of(budget))),
            *actions,
        ]
        actions += _move_pods(rollouts, observed, actions, may_make_room=not (is_paused or trial.has_failed_probe))
    idle = standing.has_served and is_idle(resource, standing.idle_rule, observed, was_idle=standing.is_idle)
    is_autoscaled = any(rollout.autoscaling and not rollout.autoscaling.external for rollout in rollouts)
    needs_reports = trial.is_open or is_autoscaled or standing.idle_rule is not None
    findings = Findings(rollouts, trial, spec_problem, other_problem, is_idle=idle, needs_reports=needs_reports)
    return Plan(actions, service_status(resource, observed, findings), needs_reports)


def _is_vetted(service: Service, rollouts: Sequence[Rollout], standing: Standing) -> bool:
    """Whether the spec's image and model may reach the routers, where they would meet all the traffic at once."""
    return all(
        standing.is_trusted(revision_of(service, each.role))
        for each in rollouts
        if each.role in service.spec.roles and each.spec.replicas and any(map(standing.is_trusted, each.revisions))
    )


def _apply_spec(
    service: Service, observed: Observed, rollouts: Sequence[Rollout], secret_uid: str, *, is_vetted: bool
) -> tuple[list[Action], Problem | None]:
    """All but the workers' pods, and why those may not be what the spec asks for."""
    revisions = Revisions(service, observed, {rollout.role: rollout for rollout in rollouts})
    actions = [*surrounding_actions(service, observed, secret_uid, is_vetted=is_vetted), *revisions.actions()]
    has_edit = any(not (isinstance(action, Apply) and action.cause == "drifted") for action in actions)
    if service.spec.paused:
        is_waiting = has_edit or revisions.problem or any(rollout.is_midway for rollout in rollouts)
        return [], Problem("Paused", "an edit waits until spec.paused is false") if is_waiting else None
    return actions, Problem("Applying", "applying the spec") if has_edit else revisions.problem


def _move_pods(
    rollouts: Sequence[Rollout], observed: Observed, earlier: Sequence[Action], *, may_make_room: bool
) -> list[Action]:
    """A role whose PodSet or revision changes in this step moves its pods in the next."""
    changing = {label_of(action.manifest, ROLE_LABEL) for action in earlier}
    actions: list[Action] = []
    for rollout in rollouts:
        if rollout.role not in changing:
            scaling = autoscale(rollout, observed)
            changing.update([rollout.role] if scaling else [])
            actions += scaling or rollout.actions()
    if may_make_room and not any(rollout.role in changing for rollout in rollouts):
        actions += make_room(rollouts, observed.now)
    return actions
