"""Whatever happens in whichever order, every request ends as it would alone, and every page comes back."""

from dataclasses import dataclass
from typing import get_args

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from fake_runner import VOCAB_SIZE, reference_output, reference_records
from scheduler_rig import Rig
from splitserve.cache.sliding import max_claim
from splitserve.options import SchedulerOptions
from splitserve.options.tiers import WritePolicy
from splitserve.protocol.requests import Grammar, Inspection, Sampling, Shaping
from splitserve.scheduler.step import DraftShape, RoundOffer
from stepped_tiers import SteppedTiers

MAX_PROMPT_TOKENS = 20
MAX_NEW_TOKENS = 16
DRAFT_SHAPES = [None, None, DraftShape(1, 1, 2), DraftShape(3, 1, 4), DraftShape(3, 3, 4)]


@dataclass
class Arrival:
    stem: int
    num_stem_tokens: int
    tail: list
    max_new_tokens: int
    seed: int
    stop_modulus: int
    num_resumed_tokens: int
    side: str | None
    report_interval: int
    inspected_from: int | None
    is_guided: bool
    cache_salt: str
    priority: int


arrivals = st.builds(
    Arrival,
    stem=st.integers(0, 1),
    num_stem_tokens=st.integers(1, MAX_PROMPT_TOKENS - 6),
    tail=st.lists(st.integers(0, 2), max_size=6),
    max_new_tokens=st.integers(0, MAX_NEW_TOKENS) | st.just(MAX_NEW_TOKENS),
    seed=st.integers(0, 1),
    stop_modulus=st.sampled_from([0, 0, 4, 10]),
    num_resumed_tokens=st.sampled_from([0, 0, 0, 1, 5]),
    side=st.sampled_from([None, None, None, "send", "receive", "move"]),
    report_interval=st.sampled_from([1, 1, 3]),
    inspected_from=st.sampled_from([None, None, None, 1, 6, MAX_PROMPT_TOKENS]),
    is_guided=st.sampled_from([False, False, True]),
    cache_salt=st.sampled_from(["", "", "", "salt"]),
    priority=st.sampled_from([0, 0, 1, -5]),
)
MISHAPS = ["abort", "break transfer", "run device", "nothing", "offer pages", "offer pages", "take over"]
MISHAPS += ["damage", "miss a deadline"]
mishaps = st.tuples(st.sampled_from(MISHAPS), st.integers(0, 7))
# Each round: what arrives, what goes wrong, and then how many pages each transfer moves and how many turns pass.
rounds = st.tuples(st.lists(arrivals, max_size=3), mishaps, st.integers(0, 3), st.integers(0, 4))


@st.composite
def rigs(draw):
    page_size = draw(st.sampled_from([1, 2, 4]))
    min_pages = -(-(MAX_PROMPT_TOKENS + MAX_NEW_TOKENS) // page_size)
    pool_sizes = st.sampled_from([min_pages, min_pages + 1, min_pages * 3 // 2, min_pages * 4])
    num_pages, window = draw(st.lists(pool_sizes, min_size=1, max_size=2)), draw(st.sampled_from([0, 0, 1, 3, 8]))
    if window:
        claim = max_claim(window, page_size)
        num_pages.append(1 + draw(st.sampled_from([claim, claim + 2, 3 * claim, 4 * min_pages])))
    max_step_tokens, shape = draw(st.sampled_from([64, 9, 4, 1])), draw(st.sampled_from(DRAFT_SHAPES))
    return Rig(
        rounds=(RoundOffer(shape, [1.0] * (max_step_tokens // shape.num_nodes)),) if shape else (),
        depth=draw(st.integers(1, 3)),
        num_stages=draw(st.sampled_from([1, 1, 2, 3])),
        options=SchedulerOptions(
            disable_radix_cache=draw(st.sampled_from([False, False, False, True])),
            schedule_policy=draw(st.sampled_from(["fcfs", "fcfs", "lpm", "dfs-weight", "lof"])),
        ),
        tiers=SteppedTiers(
            num_blocks=draw(st.sampled_from([0, 0, 2, 7, 100])),
            block_pages=draw(st.integers(1, 3)),
            has_store=draw(st.booleans()),
            hicache_write_policy=draw(st.sampled_from(get_args(WritePolicy))),
        ),
        num_pages=num_pages,
        window=window,
        page_size=page_size,
        num_rows=draw(st.sampled_from([8, 3, 1])),
        max_step_tokens=max_step_tokens,
        context_length=MAX_PROMPT_TOKENS + MAX_NEW_TOKENS,
    )


def arrive(rig, arrival):
    """Submit it, and return its whole answer."""
    # A stem goes on as the model would answer it, so prompts also hit pages that were generated.
    stem = [arrival.stem, *reference_output([arrival.stem], MAX_PROMPT_TOKENS)]
    prompt_ids = stem[: arrival.num_stem_tokens] + arrival.tail
    sampling = Sampling(seed=arrival.seed)
    stop_token_ids = list(range(0, VOCAB_SIZE, arrival.stop_modulus)) if arrival.stop_modulus else []
    expected = reference_output(prompt_ids, arrival.max_new_tokens, sampling, stop_token_ids)
    output_ids = expected[:-1][: arrival.num_resumed_tokens]
    inspects_prompt = arrival.side in (None, "send") and (arrival.inspected_from or 0) < len(prompt_ids)
    inspection = Inspection(prompt_position=arrival.inspected_from if inspects_prompt else None)
    rig.submit(
        prompt_ids,
        arrival.max_new_tokens,
        sampling=sampling,
        stop_token_ids=stop_token_ids,
        output_ids=output_ids,
        side=arrival.side,
        report_interval=arrival.report_interval,
        inspection=inspection if arrival.inspected_from else None,
        shaping=Shaping(grammar=Grammar(kind="regex", source="")) if arrival.is_guided else None,
        cache_salt=arrival.cache_salt,
        priority=arrival.priority,
    )
    return output_ids if arrival.side == "send" else expected


def take_over(rig, expected, num_later_tokens, *, is_patient):
    """The requests that have moved here, after their old engine has made some more tokens."""
    for request in [request for request in rig.scheduler.requests if request.is_held]:
        answer = rig.answers[request.rid]
        if answer.is_ready_to_take_over or not is_patient:
            later_ids = expected[int(request.rid)][len(answer.submit.request.output_ids) : -1]
            rig.take_over(answer, later_ids[:num_later_tokens])


def suffer(rig, mishap, choice, expected, disturbed):
    unfinished = [answer for answer in rig.answers.values() if answer.finish is None]
    if mishap == "abort" and unfinished:
        rig.abort(unfinished[choice % len(unfinished)])
        disturbed[unfinished[choice % len(unfinished)].submit.rid] = "abort"
    elif mishap == "break transfer" and rig.transfers.open:
        request = list(rig.transfers.open)[choice % len(rig.transfers.open)]
        rig.transfers.cancel(request, "broken")
        if request.handoff and request.handoff.side == "send":
            disturbed.setdefault(request.rid, "error")
    elif mishap == "offer pages" and unfinished:
        rig.offer_pages(unfinished[choice % len(unfinished)])
    elif mishap == "take over":
        take_over(rig, expected, choice, is_patient=False)
    elif mishap == "run device" and rig.runner.queued:
        rig.runner.run_next()
    elif mishap == "damage":
        rig.tiers.store.damage(choice)
    elif mishap == "miss a deadline":
        rig.tiers.pass_deadlines()


def expected_reason(submit, token_ids):
    if submit.handoff and submit.handoff.side == "send":
        return "handed_off"
    return "length" if len(submit.request.output_ids + token_ids) == submit.request.max_new_tokens else "stop"


def assert_has_each_record_once(answer):
    request = answer.submit.request
    known_ids = request.prompt_ids + request.output_ids
    assert answer.records == reference_records(known_ids + answer.token_ids, len(known_ids))
    first_position = request.inspection.prompt_position or len(request.prompt_ids)
    assert answer.prompt_records == reference_records(request.prompt_ids, first_position)


@settings(max_examples=900, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(rig=rigs(), script=st.lists(rounds, min_size=4, max_size=14))
def test_every_request_ends_as_it_would_alone_and_no_page_is_lost(rig, script):
    expected, disturbed = [], {}
    for new_arrivals, mishap, num_moves, num_turns in script:
        expected += [arrive(rig, arrival) for arrival in new_arrivals]
        take_over(rig, expected, mishap[1], is_patient=True)
        suffer(rig, *mishap, expected, disturbed)
        for _ in range(num_moves):
            for request in list(rig.transfers.open):
                rig.transfers.advance(request)
        for _ in range(num_turns):
            rig.turn()
            for _ in range(num_moves):
                rig.tiers.run_job(mishap[1])
        if mishap == ("nothing", 0) or num_turns == num_moves == 3:
            take_over(rig, expected, 3, is_patient=False)
            rig.run()
            rig.scheduler.flush() if mishap[1] % 2 else rig.scheduler.cache.flush()  # so that later ones hit the tiers
    take_over(rig, expected, 3, is_patient=False)
    rig.run()

    for answer, whole in zip(rig.answers.values(), expected, strict=True):
        token_ids = whole[len(answer.submit.request.output_ids) :]
        if reason := disturbed.get(answer.submit.rid):
            assert answer.finish.reason == reason
            assert answer.token_ids == token_ids[: len(answer.token_ids)]
        else:
            assert answer.finish.reason == expected_reason(answer.submit, token_ids)
            assert answer.token_ids == token_ids
            assert sum(astuple(answer.cached_tokens)) <= len(answer.submit.request.prompt_ids)
            if answer.submit.request.inspection:
                assert_has_each_record_once(answer)
    assert rig.scheduler.cache.num_available_pages == rig.scheduler.cache.num_pages
    assert (len(rig.scheduler.waiting), rig.scheduler.waiting.num_tokens) == (0, 0)
    rig.scheduler.flush()
    assert (rig.scheduler.tiers.marks.whole().added, rig.tiers.status().num_host_tokens) == ([], 0)
