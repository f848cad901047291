"""How far each revision has come, as the service's status records it.

A plan acts on what is recorded, and never on what it has only just concluded. So an operator that is killed between
the two has done nothing that its successor would not do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.manifests import Manifest, digest, label_of
from splitserve_operator.resource.rules import IdleSpec, RolloutSpec, Step
from splitserve_operator.resource.spec import PodSetSpec
from splitserve_operator.resource.status import CanaryStatus, Phase, PodSetStatus, RevisionStatus, ServiceStatus


@dataclass(frozen=True)
class Standing:
    phases: dict[str, Phase]  # by revision
    requested: list[str]
    rules: RolloutSpec
    idle_rule: IdleSpec | None
    requires_rdma: bool
    canary: CanaryStatus | None
    has_served: bool  # every role that should have workers has had all of them on its requested revision
    is_idle: bool

    @classmethod
    def read(cls, resource: Manifest, pod_sets: Sequence[Manifest]) -> "Standing":
        stored = ServiceStatus.model_validate(resource.get("status", {}))
        specs = {label_of(each, ROLE_LABEL): PodSetSpec.model_validate(each["spec"]) for each in pod_sets}
        proven = {PodSetStatus.model_validate(each.get("status", {})).proven_revision for each in pod_sets}
        requested = sorted(spec.revision for spec in specs.values())
        phases = {each.revision: _phase_of(each, stored.canary, requested) for each in stored.revisions}
        phases |= dict.fromkeys(filter(None, proven), "Accepted")
        shared = specs.get("decode") or PodSetSpec(replicas=0, revision="none")
        has_served = all(spec.revision in proven or not spec.replicas for spec in specs.values())
        canary = _still_valid(stored.canary, requested, phases, shared.rollout)
        is_idle = stored.idle and has_served and shared.idle is not None
        return cls(phases, requested, shared.rollout, shared.idle, shared.requires_rdma, canary, has_served, is_idle)

    def phase_of(self, revision: str) -> Phase:
        return self.phases.get(revision, "Untested")

    def is_trusted(self, revision: str) -> bool:
        """Whether routers may give its workers any request."""
        return self.phase_of(revision) in ("Accepted", "Retiring")

    @property
    def is_rejected(self) -> bool:
        return self.canary is not None and self.canary.failure is not None

    @property
    def step(self) -> Step | None:
        """The one that the canary is at, or will begin with."""
        return self.rules.steps[self.canary.step if self.canary else 0] if self.rules.steps else None


def rules_digest(rules: RolloutSpec) -> str:
    return digest(rules.to_json())


def _phase_of(stored: RevisionStatus, canary: CanaryStatus | None, requested: list[str]) -> Phase:
    """An overtaken canary may hold most of the slots, so it serves until its pods are replaced."""
    if stored.revision in requested:
        return "Untested" if stored.phase == "Retiring" else stored.phase
    has_had_traffic = canary and stored.revision in canary.revisions and stored.phase == "Canary"
    return "Retiring" if has_had_traffic else stored.phase


def _still_valid(
    canary: CanaryStatus | None, requested: list[str], phases: dict[str, Phase], rules: RolloutSpec
) -> CanaryStatus | None:
    """New rules, or an edit to some of its roles, restart a canary's step, and let one that has failed try again."""
    if canary is None or (canary.revisions, canary.rules) == (requested, rules_digest(rules)):
        return canary
    if canary.failure or not rules.steps or not any(phases.get(each) == "Canary" for each in requested):
        return None
    return CanaryStatus(revisions=requested, rules=rules_digest(rules), step=min(canary.step, len(rules.steps) - 1))
