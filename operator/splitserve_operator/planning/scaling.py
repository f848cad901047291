"""How many workers a role needs, and whether the service needs any."""

import math
from collections.abc import Sequence
from datetime import datetime

from splitserve_operator.manifests import Manifest, condition_of, has_condition, seconds_since
from splitserve_operator.planning.actions import Scale
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.reports import Demand
from splitserve_operator.planning.rollout import Rollout
from splitserve_operator.resource.rules import Autoscaling, IdleSpec
from splitserve_operator.resource.schema import seconds_of

TOLERANCE = 0.1  # a load that is this little above the target adds no worker
SILENCE_PATIENCE_S = 60  # longer than a new router takes to listen


def autoscale(rollout: Rollout, observed: Observed) -> list[Scale]:
    scaling, count = rollout.autoscaling, rollout.spec.replicas
    if scaling is None or scaling.max is None:
        return []
    wanted = _follow_demand(rollout, scaling, observed.reports.demands, observed.now) if rollout.slots else count
    wanted = min(max(wanted, scaling.min), scaling.max)
    return [Scale(rollout.pod_set, wanted)] if wanted != count else []


def _follow_demand(rollout: Rollout, scaling: Autoscaling, demands: Sequence[Demand], now: datetime) -> int:
    """Out at once, and in only after a long look."""
    count, patience_s = len(rollout.slots), seconds_of(scaling.scale_in_after)
    needs = [(each.began_at, scaling.engines_for(each.loads[rollout.role]) / rollout.dp_size) for each in demands]
    if not needs:
        return count
    if needs[-1][1] > count * (1 + TOLERANCE):
        # A queue grows for as long as new workers load, so it overstates how many more are needed.
        return max(count, min(math.ceil(needs[-1][1]), 2 * sum(slot.serves for slot in rollout.slots)))
    older = [index for index, (began_at, _) in enumerate(needs) if (now - began_at).total_seconds() >= patience_s]
    if not (older and rollout.settled_since and seconds_since(rollout.settled_since, now) >= patience_s):
        return count
    peak = max(need for _, need in needs[older[-1] :])
    # An empty queue does not show how much slack there is, so only a part goes at a time.
    return min(count, max(math.ceil(peak), count - math.ceil(count / 4)))


def is_idle(resource: Manifest, rule: IdleSpec | None, observed: Observed, *, was_idle: bool) -> bool:
    """For a service whose requested revisions have all served."""
    if rule is None:
        return False
    reports, after_s = observed.reports, seconds_of(rule.after)
    if any(report.quiet_s is not None and report.quiet_s < after_s for report in reports.latest):
        return False
    # A router that cannot be asked may be holding a request.
    if was_idle or reports.failure or not reports.latest:
        silence_s = (observed.now - (reports.failing_since or observed.now)).total_seconds()
        return was_idle and silence_s < SILENCE_PATIENCE_S
    return (
        has_condition(resource, "Ready")
        and seconds_since(condition_of(resource, "Ready")["lastTransitionTime"], observed.now) >= after_s
        and all(report.uptime_s >= after_s for report in reports.latest)
    )
