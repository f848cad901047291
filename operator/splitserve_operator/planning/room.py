"""With no spare GPU, an old pod has to go before its successor can start. This chooses which, and when."""

from collections.abc import Sequence
from datetime import datetime

from splitserve_operator.manifests import seconds_since
from splitserve_operator.planning.actions import Action
from splitserve_operator.planning.problems import Problem
from splitserve_operator.planning.rollout import Rollout
from splitserve_operator.planning.workers import Worker

# How long the scheduler gets to find a new pod a place of its own.
ROOM_PATIENCE_S = 15.0


def make_room(rollouts: Sequence[Rollout], now: datetime) -> list[Action]:
    """Across all roles, at most one slot is given up at a time."""
    if idle := [worker for rollout in rollouts for worker in _in_the_way(rollout, now) if not worker.is_ready]:
        return _deletions(idle)
    if not _is_settled(rollouts, now):
        return []
    if squatters := _squatters(rollouts, now):
        return _deletions(squatters)
    if not _all_slots_serve(rollouts):
        return []
    # One pod of a role is enough for its probe.
    in_need = [rollout for rollout in rollouts if not (rollout.is_untested and _has_a_place(rollout))]
    victims = [
        worker for rollout in in_need if not is_blocked(rollout, rollouts, now) for worker in _in_the_way(rollout, now)
    ]
    return _deletions(victims[:1])


def is_blocked(rollout: Rollout, rollouts: Sequence[Rollout], now: datetime) -> bool:
    """Whether it gets no more room until the pods that are on trial have come through, so they must not wait for it."""
    if not any(each.is_on_trial and _has_a_place(each) for each in rollouts):
        return False
    if not _all_slots_serve(rollouts):  # they may have taken the place that an empty slot needs
        is_waiting = any(worker.unschedulable_s(now) >= ROOM_PATIENCE_S for worker in rollout.new_workers)
        return is_waiting and _is_settled(rollouts, now)
    trusted = [worker for each in rollouts for worker in each.trusted_workers if worker.is_ready]
    return len(trusted) == 1 and _in_the_way(rollout, now) == trusted


def blame_for_outage(rollouts: Sequence[Rollout], now: datetime) -> Problem | None:
    """What is wrong with a new pod that has taken the place of the service's last worker, and does not start."""
    if any(slot.serves for rollout in rollouts for slot in rollout.slots):
        return None
    for slot in (slot for rollout in rollouts if rollout.is_on_trial for slot in rollout.slots):
        new, old = slot.new, slot.old
        if new and old and new.is_failing(now) and old.unschedulable_s(now) >= ROOM_PATIENCE_S:
            return new.problem
    return None


def _deletions(workers: Sequence[Worker]) -> list[Action]:
    return [deletion for worker in workers for deletion in worker.deletions()]


def _squatters(rollouts: Sequence[Rollout], now: datetime) -> list[Worker]:
    """Groups that have nodes for only some pods, and so keep another worker from starting, as well as themselves.

    The scheduler places pod by pod. Their successors are behind that other worker in its queue.
    """
    slots = sorted((slot for rollout in rollouts for slot in rollout.slots), key=lambda slot: slot.serves)
    waiting = [worker for slot in slots for worker in slot.workers if worker.unschedulable_s(now) >= ROOM_PATIENCE_S]
    partly_placed = [worker for worker in reversed(waiting) if worker.num_placed]
    for worker in waiting:
        others = [each for each in partly_placed if each is not worker]
        if worker.would_fit_for(others):
            return next(others[:count] for count in range(1, len(others) + 1) if worker.would_fit_for(others[:count]))
    return []


def _is_settled(rollouts: Sequence[Rollout], now: datetime) -> bool:
    """A pod that has just left may have freed a place that the scheduler has not yet handed on."""
    return all(each.settled_since and seconds_since(each.settled_since, now) >= ROOM_PATIENCE_S for each in rollouts)


def _all_slots_serve(rollouts: Sequence[Rollout]) -> bool:
    return all(slot.serves for rollout in rollouts for slot in rollout.slots)


def _has_a_place(rollout: Rollout) -> bool:
    return any(worker.is_scheduled for worker in rollout.new_workers)


def _in_the_way(rollout: Rollout, now: datetime) -> list[Worker]:
    return [
        slot.old
        for slot in rollout.slots
        if slot.new
        and slot.old
        and slot.new.unschedulable_s(now) >= ROOM_PATIENCE_S
        and slot.new.needs_place_of(slot.old)
    ]
