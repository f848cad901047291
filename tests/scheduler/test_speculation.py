"""Drafts are as deep as pays."""

from collections import Counter

from fake_runner import reference_output
from scheduler_rig import Rig
from splitserve.protocol.status import DraftCounts
from splitserve.scheduler.step import DraftShape, RoundOffer

OFFERS = (
    RoundOffer(DraftShape(1, 1, 2), [1.1, 1.2, 1.3, 1.4, 1.5]),
    RoundOffer(DraftShape(4, 1, 5), [1.5, 2.0, 4.0]),
)


def depths(rig, num_requests, num_accepted, num_tokens=300):
    """How many steps had drafts of each depth."""
    rig.plans.clear()
    rig.runner.count_accepted = lambda row, depth: min(num_accepted, depth)
    answers = [rig.submit([index], num_tokens) for index in range(num_requests)]
    rig.run()
    assert answers[0].token_ids == reference_output([0], num_tokens)
    return Counter(plan.draft.depth if plan.draft else 0 for plan in rig.plans if len(plan.rows) == num_requests)


def test_drafts_shrink_to_none_as_the_batch_grows():
    rig = Rig(rounds=OFFERS, num_pages=[512])
    assert [depths(rig, count, 4, 60).most_common(1)[0][0] for count in (1, 2, 4, 6)] == [4, 4, 1, 0]


def test_useless_drafts_are_given_up_and_taken_up_again_once_they_are_good():
    rig = Rig(rounds=OFFERS, num_pages=[512])
    useless = depths(rig, 1, 0)
    assert useless[0] + 1.1 * useless[1] + 1.5 * useless[4] < 1.02 * useless.total()
    assert depths(rig, 1, 4).most_common(1)[0][0] == 4


def test_outputs_count_each_pass_and_draft_once():
    rig = Rig(rounds=OFFERS[1:])
    rig.runner.count_accepted = lambda row, depth: 2
    answer = rig.submit([1, 2], 10, report_interval=4)
    rig.run()
    total = DraftCounts()
    for output in answer.outputs:
        total = total.plus(output.drafts)
    assert total == rig.scheduler.counters.drafts == DraftCounts(num_passes=3, num_proposed=12, num_accepted=6)
    assert (total.accept_length, total.accept_rate) == (3, 0.5)
