"""Judges a canary against the revisions that serve beside it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from splitserve.protocol.report import Durations, RouterReport, Score
from splitserve_operator.manifests import container_status, dig
from splitserve_operator.planning.workers import Worker
from splitserve_operator.resource.rules import RolloutSpec

MIN_EARLY_FAILURES = 3  # before a step's end, when the requests that would outweigh one or two are still to come
MIN_TIMED_REQUESTS = 20  # on each side
MIN_SIGMAS = 4  # for what clients cause too, and so is never the same on both sides
_LATENCIES: dict[str, Callable[[Score], Durations]] = {
    "its first token": lambda score: score.first_token,
    "each further token": lambda score: score.next_token,
}


@dataclass(frozen=True)
class Side:
    scores: Sequence[Score]
    workers: Sequence[Worker]

    @property
    def num_requests(self) -> int:
        return sum(score.num_requests for score in self.scores)

    @property
    def num_errors(self) -> int:
        return sum(score.num_errors for score in self.scores)

    @property
    def num_resumed(self) -> int:
        return sum(score.num_resumed for score in self.scores)

    @property
    def failed_percent(self) -> float:
        return 100 * (self.num_errors + self.num_resumed) / max(self.num_requests, 1)

    @property
    def num_unanswered(self) -> int:
        return sum(score.num_unanswered for score in self.scores)

    def restarted(self, since: str) -> list[Worker]:
        return [worker for worker in self.workers if _last_exit(worker) >= since]

    def mean_log(self, latency: Callable[[Score], Durations]) -> float | None:
        count = sum(latency(score).count for score in self.scores)
        return sum(latency(score).log_sum for score in self.scores) / count if count >= MIN_TIMED_REQUESTS else None


def sides(reports: Sequence[RouterReport], new: Sequence[Worker], old: Sequence[Worker]) -> tuple[Side, Side]:
    return Side([each.canary for each in reports], new), Side([each.others for each in reports], old)


def fault_of(canary: Side, others: Side, rules: RolloutSpec, since: str, *, is_step_over: bool) -> str | None:
    """What is wrong with the canary, if anything. Trouble that both sides have is not its fault."""
    restarted = canary.restarted(since)
    if len(restarted) * max(len(others.workers), 1) > len(others.restarted(since)) * len(canary.workers):
        problem = restarted[0].problem
        return problem.message if problem else f"pod {restarted[0].name} has restarted"
    is_telling = is_step_over or canary.num_errors + canary.num_resumed >= MIN_EARLY_FAILURES
    if is_telling and canary.failed_percent > others.failed_percent + rules.max_error_percent:
        return (
            f"of its {canary.num_requests} requests, {canary.num_errors} failed and {canary.num_resumed} had to be "
            f"resumed: {canary.failed_percent:.1f}%, against {others.failed_percent:.1f}% of the others'"
        )
    if _leaves_more_unanswered(canary, others, rules.max_error_percent / 100):
        return (
            f"of its {canary.num_requests} requests, {canary.num_unanswered} were refused as invalid or given up "
            f"before their first token, against {others.num_unanswered} of the others' {others.num_requests}"
        )
    for what, latency in _LATENCIES.items() if is_step_over else ():
        ours, theirs = canary.mean_log(latency), others.mean_log(latency)
        if ours is not None and theirs is not None and ours - theirs > math.log1p(rules.max_slowdown_percent / 100):
            return f"{what} takes {math.exp(min(ours - theirs, 20)):.1f} times as long as the others'"
    return None


def _leaves_more_unanswered(canary: Side, others: Side, margin: float) -> bool:
    """A z-test of two proportions."""
    if canary.num_unanswered < MIN_EARLY_FAILURES or not (canary.num_requests and others.num_requests):
        return False
    excess = canary.num_unanswered / canary.num_requests - others.num_unanswered / others.num_requests
    pooled = min((canary.num_unanswered + others.num_unanswered) / (canary.num_requests + others.num_requests), 1)
    sigma = math.sqrt(pooled * (1 - pooled) * (1 / canary.num_requests + 1 / others.num_requests))
    return excess > max(margin, MIN_SIGMAS * sigma)


def _last_exit(worker: Worker) -> str:
    states = (container_status(pod).get(state) for pod in worker.pods for state in ("state", "lastState"))
    return str(max(dig(state, "terminated", "finishedAt", default="") for state in states))
