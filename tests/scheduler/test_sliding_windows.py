"""What random traffic does not show of a sliding group: how little it holds, and how far prefixes hit."""

from types import SimpleNamespace

import torch
from transformers import AutoConfig

from fake_runner import reference_output
from scheduler_rig import Rig
from splitserve.bench.shapes import SHAPES
from splitserve.cache.sliding import max_claim
from splitserve.models.families import outline_model
from splitserve.options import RunnerOptions
from splitserve.runner.pool_sizes import PoolSizes

WINDOW = 8
CLAIM = max_claim(WINDOW, 4)
PROMPT = [index % 47 for index in range(200)]


def answered(rig, prompt_ids, num_tokens=3, **fields):
    answer = rig.submit(prompt_ids, num_tokens, **fields)
    rig.run()
    assert answer.token_ids == reference_output(prompt_ids, num_tokens)
    return answer


def test_requests_far_longer_than_the_sliding_pool_run_side_by_side():
    rig = Rig(num_pages=(400, 4 * CLAIM + 1), window=WINDOW)
    answers = [rig.submit([first, *PROMPT], 150) for first in range(3)]
    rig.run()
    assert [each.token_ids for each in answers] == [reference_output([first, *PROMPT], 150) for first in range(3)]
    assert max(len(plan.rows) for plan in rig.plans) == 3
    assert not any(answer.finish.num_preemptions for answer in answers)


def test_a_prefix_hits_only_where_its_window_is_still_cached():
    rig = Rig(num_pages=(400, 21), window=WINDOW)
    answered(rig, PROMPT)
    assert answered(rig, [*PROMPT, 1]).cached_tokens.device == 200
    assert answered(rig, [*PROMPT[:160], 1]).cached_tokens.device == 160
    assert answered(rig, [*PROMPT[:60], 1]).cached_tokens.device == 0
    assert answered(rig, [*PROMPT[:60], 2]).cached_tokens.device == 60


def test_a_receiver_needs_only_the_last_window():
    rig = Rig(num_pages=(400, CLAIM + 1), window=WINDOW)
    assert answered(rig, PROMPT, side="receive").cached_tokens.peer == 200


def test_gemma_3_holds_three_times_as_many_long_requests():
    config, length = AutoConfig.for_model(**SHAPES["gemma-3-27b"]), 32_768
    model = outline_model(config, 2048, torch.bfloat16, torch.device("cpu"))

    def num_requests(**options):
        sizes = PoolSizes.of(model, RunnerOptions(**options), length, torch.bfloat16)
        pool = SimpleNamespace(full=(pages := sizes.full_pages_within(2**40)), sliding=sizes.sliding_pages_for(pages))
        assert pool.full * sizes.full_page_bytes + pool.sliding * sizes.sliding_page_bytes <= 2**40
        return min(pool.full * 16 // length, pool.sliding // sizes.max_claim if pool.sliding else pages)

    assert num_requests() >= 3 * num_requests(disable_hybrid_swa_memory=True)
