"""Which adapters the routers have their workers load."""

from collections.abc import Iterator, Sequence

from splitserve.options.adapters import AdapterSource
from splitserve_operator.objects.pod_sets import revision_of
from splitserve_operator.objects.service import Service
from splitserve_operator.objects.worker_template import adapter_sources
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem
from splitserve_operator.planning.rollout import Rollout

_PATIENCE_S = 30

Declared = dict[str, tuple[AdapterSource, ...]]  # by revision


def declared_adapters(before: Declared, service: Service | None, rollouts: Sequence[Rollout]) -> Declared:
    """An older revision keeps those that it had, since the spec's may be for another model."""
    declared = {revision: before[revision] for each in rollouts for revision in each.revisions if revision in before}
    if service is not None:
        for revision in (revision_of(service, role) for role in service.spec.roles):
            if service.spec.model.adapters is not None or revision in declared:
                declared[revision] = adapter_sources(service.spec.model)
    return dict(sorted(declared.items()))


def adapter_problems(observed: Observed, rollouts: Sequence[Rollout]) -> Iterator[Problem]:
    problems = dict(sorted(item for report in observed.reports.latest for item in report.adapter_problems.items()))
    for revision in (rollout.target for rollout in rollouts if rollout.target in problems):
        yield Problem("AdapterFailed", problems[revision], _PATIENCE_S)
