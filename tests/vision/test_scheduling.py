"""Pictures as the scheduler, the caches and the router's marks know them, with no model."""

import dataclasses
import hashlib
from array import array

import pytest
from msgspec.structs import replace

import scheduler_rig
from fake_runner import fake_capacity, reference_output
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.prefixes import key_ids_of
from splitserve.protocol.requests import Picture
from splitserve.routing.policies import Prompt
from splitserve.scheduler import pictures, waiting
from stepped_tiers import SteppedTiers

VISION = VisionInfo(image_token_id=7, token_side=1, patches_per_token=2, max_picture_tokens=24)


def picture(position, name, rows=2, columns=4):
    digest = hashlib.sha256(name.encode()).digest()
    return Picture(position=position, rows=rows, columns=columns, pixels=bytes(3 * rows * columns), digest=digest)


@pytest.fixture
def make_rig(monkeypatch):
    def capacity(**sizes):
        return dataclasses.replace(fake_capacity(page_size=8, **sizes), vision=VISION)

    monkeypatch.setattr(scheduler_rig, "fake_capacity", capacity)
    return scheduler_rig.Rig


def test_a_step_encodes_within_its_budget_and_answers_in_progress_go_on(make_rig):
    rig = make_rig(max_step_tokens=40)
    running = rig.submit([1, 2], 30)
    rig.turn()
    prompt = [3, *[7] * 64]
    answer = rig.submit(
        prompt, 2, pictures=[picture(1, "large", 4, 6), *(picture(25 + 8 * n, str(n)) for n in range(5))]
    )
    rig.run()
    encoded = [pictures.count_new_tokens(plan.placements) for plan in rig.plans]
    assert list(filter(None, encoded)) == [24, 16, 16, 8]
    assert all(len(plan.rows) == 2 for plan in rig.plans if plan.placements)
    assert (running.token_ids, answer.token_ids) == (reference_output([1, 2], 30), reference_output(prompt, 2))


def test_the_embeddings_that_were_unused_for_longest_make_room(make_rig, monkeypatch):
    monkeypatch.setattr(pictures, "MIN_KEPT_TOKENS", 0)  # so two of the largest are kept
    rig = make_rig(max_step_tokens=512)
    for index, name in enumerate("abacab"):
        rig.submit([index, *[7] * 24], 1, pictures=[picture(1, name, 4, 6)])
        rig.run()
    assert [each.is_new for plan in rig.plans for each in plan.placements] == [True, True, False, True, False, True]
    rig.submit([7] * 96, 1, pictures=[picture(24 * index, name, 4, 6) for index, name in enumerate("wxyz")])
    rig.run()
    assert [len(plan.placements) for plan in rig.plans[-2:]] == [2, 2]


def test_the_host_tier_and_a_router_share_the_text_before_a_picture_and_no_more(make_rig):
    rig = make_rig(num_pages=(32,), tiers=SteppedTiers(num_blocks=32, block_pages=8))
    prompt, position = [*range(1, 41), *range(1, 41), *[7] * 8, *range(1, 41), *range(1, 41), *range(1, 41)], 80

    def ask(name):
        answer = rig.submit(prompt, 1, pictures=[picture(position, name)])
        rig.run()
        rig.scheduler.cache.flush()
        return answer

    first = ask("a")
    known = set(rig.scheduler.tiers.marks.whole().added)
    request = first.submit.request
    other = replace(request, pictures=[picture(position, "b")])
    assert [len(known.intersection(Prompt(each)._marks)) for each in (request, other)] == [3, 1]
    assert [ask(name).cached_tokens.host for name in "ba"] == [64, 192]


@pytest.mark.parametrize("position", range(8, 16))
def test_the_first_page_with_any_of_a_picture_has_a_whole_digest(position):
    token_ids = array("I", range(32))
    first, second = (key_ids_of(token_ids, [picture(position, name)]) for name in "ab")
    assert first[:8] == token_ids[:8]
    assert all(one != other for one, other in zip(first[8:16], second[8:16], strict=True))
    assert key_ids_of(array("I", [*range(8), 0, *range(9, 32)]), [picture(position, "a")])[8:16] != first[8:16]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ([picture(15, "a")], "the end of the prompt"),
        ([picture(0, "a"), picture(7, "b")], "overlaps another"),
        ([picture(0, "a", 5, 5)], "may have 24"),
        ([picture(0, "a", -2, -4)], "not a picture"),
        ([replace(picture(0, "a"), pixels=b"")], "not a picture"),
        ([replace(picture(0, "a"), gains=(1.0, float("nan"), 1.0))], "scaling"),
    ],
)
def test_an_engine_refuses_a_picture_that_would_fail_on_the_device(make_rig, given, problem):
    finish = make_rig().submit([7] * 20, 1, pictures=given).finish
    assert finish.status_code == 400
    assert problem in finish.message


def test_the_queue_is_bounded_in_pixels_and_still_takes_text(make_rig, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_QUEUED_PIXEL_BYTES", 48)
    rig = make_rig()
    for _ in range(2):
        answers = [rig.submit([7] * 9, 1, pictures=given) for given in [*[[picture(0, "a")]] * 3, []]]
        rig.run()
        assert [answer.finish.is_busy for answer in answers] == [False, False, True, False]
