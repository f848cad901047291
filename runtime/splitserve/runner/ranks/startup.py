"""Joins the runners of an engine's ranks, once each has started its own."""

from collections.abc import Callable
from dataclasses import dataclass

from splitserve.distributed.member import Member
from splitserve.models.dividing import has_experts
from splitserve.runner.kv_pool import Holding
from splitserve.runner.ranks.cadence import Cadence
from splitserve.runner.ranks.crew import Crew
from splitserve.runner.ranks.follower import Follower
from splitserve.runner.ranks.leader import Leader
from splitserve.runner.ranks.pages import JoinedPools
from splitserve.runner.ranks.plans import Handles
from splitserve.runner.ranks.upkeep import Chores, JoinedAdapters, JoinedSaver, JoinedWeights
from splitserve.runner.startup import StartedRunner
from splitserve.transfer.memory import PageMemory


@dataclass(frozen=True)
class Joined:
    """Takes the place of the same fields of a `StartedRunner`."""

    runner: Leader
    page_memory: PageMemory
    weights: JoinedWeights
    adapters: JoinedAdapters | None
    saver: JoinedSaver | None


def lead(started: StartedRunner, member: Member, folder: str, wake: Callable[[], None]) -> Joined:
    forward, handles = started.plain.forward, Handles()
    holdings, keeps_step = _compare_notes(started, member)
    crew = Crew.muster(member, folder, keeps_step=keeps_step)
    cadence, chores = Cadence(crew.to_leaders, crew.from_leaders, wake), Chores(crew.lines["chores"], handles)
    leader = Leader(started.runner, forward, forward.ranks, crew.lines["steps"], handles, cadence)
    pools = JoinedPools(forward.pool, holdings, crew.lines["pages"], lambda: leader.num_retired_steps)
    return Joined(
        leader,
        pools if crew.lines["pages"].wires else forward.pool,
        JoinedWeights(started.weights, leader, chores, cadence),
        JoinedAdapters(started.adapters, chores) if started.adapters else None,
        JoinedSaver(started.saver, leader, cadence) if started.saver else None,
    )


def follow(started: StartedRunner, member: Member) -> Follower:
    _compare_notes(started, member)
    return Follower(started, member)


def _compare_notes(started: StartedRunner, member: Member) -> tuple[dict[int, list[Holding]], bool]:
    """What each rank holds of the KV, and whether the engines must keep step."""
    forward = started.plain.forward
    holdings = member.gather(forward.pool.holdings, list[Holding])
    has_any_experts = any(member.gather(has_experts(forward.model), bool))
    return dict(enumerate(holdings)), has_any_experts and member.shape.engines_share_experts
