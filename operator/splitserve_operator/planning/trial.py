"""A new revision's way to its traffic: a probe that moves KV through it, and then the canary's steps."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from splitserve.protocol.report import RouterReport
from splitserve.protocol.service import Trial as RouterTrial
from splitserve_operator.manifests import digest, seconds_since, timestamp
from splitserve_operator.objects.pod_sets import commits_of
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem
from splitserve_operator.planning.rollout import Rollout
from splitserve_operator.planning.room import blame_for_outage, is_blocked
from splitserve_operator.planning.standing import Standing, rules_digest
from splitserve_operator.planning.verdict import fault_of, sides
from splitserve_operator.planning.workers import Worker
from splitserve_operator.resource.schema import seconds_of
from splitserve_operator.resource.status import CanaryStatus, Phase, RevisionStatus

PROBE_PATIENCE_S = 20.0  # a router tries again every few seconds


class Trial:
    """`phases` and `canary` are what the status should record next."""

    def __init__(self, standing: Standing, rollouts: Sequence[Rollout], observed: Observed, *, is_paused: bool) -> None:
        self._standing = standing
        self._rollouts = rollouts
        self._reports = observed.reports.latest
        self._now = observed.now
        self._is_paused = is_paused
        self._candidates = [rollout for rollout in rollouts if rollout.is_on_trial and not standing.is_rejected]
        self._entrants = [each for each in self._candidates if not is_blocked(each, rollouts, observed.now)]
        self._probe_problems = {each: self._probe_problem(each) for each in self._candidates if each.is_untested}
        self.phases, self.canary = self._advance()

    @property
    def is_open(self) -> bool:
        return bool(self._candidates)

    @property
    def has_failed_probe(self) -> bool:
        return any(problem and problem.reason == "KvTransferFailed" for problem in self._probe_problems.values())

    @property
    def rejection(self) -> Problem | None:
        if not (canary := self._standing.canary) or not canary.failure:
            return None
        reason = "CanaryFailed" if self._standing.step else "RolledBack"
        advice = "Revert the edit, or change anything in spec.rollout to try again"
        return Problem(reason, f"the new revision is rolled back: {canary.failure}. {advice}", 0)

    def for_routers(self) -> RouterTrial:
        known = sorted({revision for each in self._rollouts for revision in (each.requested, *each.revisions)})
        canaries = self._canaries()
        untested = [each for each in known if not self._standing.is_trusted(each) and each not in canaries]
        return RouterTrial(untested=tuple(untested), canary=canaries, percent=self._percent(), round=self._round())

    def problems(self) -> Iterator[Problem]:
        canary, step = self._standing.canary, self._standing.step
        for rollout, problem in self._probe_problems.items():
            if any(worker.is_ready for worker in rollout.new_workers):
                yield problem or _testing(rollout)
        if canary and step and self._entrants:
            end = canary.since and datetime.fromisoformat(canary.since) + timedelta(seconds=seconds_of(step.hold))
            progress = f"until {timestamp(end)}" if end else "once it has the workers for that"
            number = f"step {canary.step + 1} of {len(self._standing.rules.steps)}"
            yield Problem("Canary", f"{number}: the new revision gets {step.traffic}% of the requests {progress}")

    def revisions(self) -> Iterator[RevisionStatus]:
        for rollout in self._rollouts:
            shares = self._shares(rollout)
            for revision in sorted({rollout.requested, *rollout.revisions}):
                commits = commits_of(rollout.revisions.get(revision))
                yield RevisionStatus(
                    role=rollout.role,
                    revision=revision,
                    phase=self.phases.get(revision, "Untested"),
                    ready_replicas=rollout.num_ready(revision),
                    traffic_percent=round(shares.get(revision, 0)),
                    commit=commits.get("model"),
                    draft_commit=commits.get("model.draft"),
                )

    def _advance(self) -> tuple[dict[str, Phase], CanaryStatus | None]:
        standing, canary = self._standing, self._standing.canary
        first = CanaryStatus(revisions=standing.requested, rules=rules_digest(standing.rules), step=0)
        if fault := canary.failure if canary and standing.is_rejected else self._fault():
            trusted = {revision: phase for revision, phase in standing.phases.items() if standing.is_trusted(revision)}
            return trusted, (canary or first).model_copy(update={"failure": fault})
        tested = [each.target for each in self._candidates if not self._probe_problems.get(each)]
        phases: dict[str, Phase] = standing.phases | dict.fromkeys(tested, "Canary")
        promoted: dict[str, Phase] = phases | dict.fromkeys(tested, "Accepted")
        # A first revision has nothing to be judged against, and nothing to give its traffic back to.
        if not any(each.fallback for each in self._candidates):
            return promoted, None
        if standing.step is None:
            return phases if self._is_paused else promoted, None
        are_all_tested = bool(tested) and all(each.target in tested for each in self._entrants)
        if canary is None:
            return phases, first if are_all_tested and not self._is_paused else None
        if canary.since is None:
            has_its_share = are_all_tested and min(self._capacities(), default=100) >= standing.step.traffic
            return phases, canary.model_copy(update={"since": timestamp(self._now) if has_its_share else None})
        if not self._is_step_over() or self._is_paused or any(not each.is_ready for each in self._new_workers()):
            return phases, canary
        if canary.step + 1 < len(standing.rules.steps):
            return phases, canary.model_copy(update={"step": canary.step + 1, "since": None})
        return promoted, None

    def _fault(self) -> str | None:
        if problem := blame_for_outage(self._rollouts, self._now):
            return problem.message
        if not (self._canaries() and (canary := self._standing.canary)):
            return None
        old = [worker for each in self._rollouts for worker in each.trusted_workers]
        both = sides(self._scored_reports(), self._new_workers(), old)
        since = canary.since or timestamp(self._now)  # a pod that restarts as it loads has failed no request
        return fault_of(*both, self._standing.rules, since, is_step_over=self._is_step_over())

    def _is_step_over(self) -> bool:
        canary, step = self._standing.canary, self._standing.step
        if not (canary and canary.since and step and self._scored_reports()):
            return False
        return seconds_since(canary.since, self._now) >= seconds_of(step.hold)

    def _scored_reports(self) -> list[RouterReport]:
        return [report for report in self._reports if report.round == self._round()]

    def _new_workers(self) -> list[Worker]:
        return [worker for each in self._candidates for worker in each.new_workers if worker.is_scheduled]

    def _probe_problem(self, rollout: Rollout) -> Problem | None:
        """None once it has passed."""
        probes = [report.probes[rollout.target] for report in self._reports if rollout.target in report.probes]
        what = f"{rollout.role} revision {rollout.target}"
        if not (probes and rollout.num_ready(rollout.target)):
            return _testing(rollout)
        probe = min(probes, key=lambda each: ("moved", "failed", "alone").index(each.outcome))
        if probe.outcome == "failed":
            return Problem("KvTransferFailed", f"a request through {what} failed: {probe.detail}", PROBE_PATIENCE_S)
        if probe.outcome == "moved":
            if not (self._standing.requires_rdma and probe.transport == "tcp"):
                return None
            cause = f"the KV of {what} moves by TCP, and network.rdma.required is set: {probe.detail}"
            return Problem("KvTransferFailed", cause, PROBE_PATIENCE_S)
        peer = next((each for each in self._rollouts if each is not rollout and each.slots), None)
        if not probe.needs_peer:
            return None
        if peer is None or is_blocked(peer, self._rollouts, self._now):
            return None  # there is no peer to be had before this one serves
        if not peer.num_ready(peer.target):
            return _testing(rollout)
        cause = f"no {peer.role} worker can exchange KV with {what}: their weights, dtype or page-size differ"
        return Problem("KvTransferFailed", cause, PROBE_PATIENCE_S)

    def _canaries(self) -> tuple[str, ...]:
        tested = (each.target for each in self._candidates if not each.is_untested)
        return tuple(sorted(tested)) if self._standing.canary else ()

    def _percent(self) -> int:
        """While a step's pods start, the share grows with them, but leaves no role more than its old pods can carry."""
        canary, step = self._standing.canary, self._standing.step
        if not (canary and step and self._canaries()):
            return 0
        if canary.since:
            return step.traffic
        overflows = (
            100 * (sum(slot.is_done and not slot.old for slot in each.slots) - 1) // len(each.slots)
            for each in self._entrants
            if not each.is_untested
        )
        return min(step.traffic, max([min(self._capacities(), default=100), *overflows]))

    def _capacities(self) -> list[int]:
        return [100 * each.num_ready(each.target) // len(each.slots) for each in self._entrants]

    def _round(self) -> str:
        canary = self._standing.canary
        return digest([canary.revisions, canary.rules, canary.step, canary.since]) if canary else ""

    def _shares(self, rollout: Rollout) -> dict[str, float]:
        """As a router gives them, if it spreads requests evenly over the workers that it may use."""
        trusted = [worker.revision for worker in rollout.trusted_workers if worker.is_ready]
        others = [worker.revision for slot in rollout.slots for worker in slot.workers if worker.is_ready]
        has_trusted = any(worker.is_ready for each in self._rollouts for worker in each.trusted_workers)
        percent = self._percent() if has_trusted and rollout.target in self._canaries() else 0
        usual = trusted if has_trusted else others
        shares = {revision: (100 - percent) * usual.count(revision) / len(usual) for revision in usual}
        return shares | {rollout.target: percent} if percent else shares


def _testing(rollout: Rollout) -> Problem:
    return Problem("Testing", f"waiting for a router to move KV through {rollout.role} revision {rollout.target}")
