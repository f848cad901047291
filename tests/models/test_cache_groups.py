"""What each kind of cache group needs beyond a forward pass: the tiers, and its line in the memory's summary."""

import functools
import logging
import time

import pytest

from in_process_handoff import DEADLINE_S
from logit_rig import NO_TRANSFERS
from quantized_models import start
from scheduler_rig import Answer, FakeGuides
from splitserve.engine.tiers import make_tiers, open_store
from splitserve.options import SchedulerOptions, TierOptions
from splitserve.protocol.messages import CachedTokens, Submit
from splitserve.protocol.requests import GenerationRequest, Inspection, Sampling
from splitserve.scheduler.scheduler import Scheduler
from tiny_models import distinct_ids
from tiny_poolers import write_pooler

REQUEST = GenerationRequest(
    prompt_ids=distinct_ids(140), sampling=Sampling(), max_new_tokens=4, inspection=Inspection(num_top=3)
)


@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3", "t5"])
def test_kv_from_the_host_and_from_storage_answers_as_the_devices_does(name, family_folder, tmp_path):
    started = start(family_folder(name), max_total_tokens=512, chunked_prefill_size=48, swa_full_tokens_ratio=0.5)
    options = TierOptions(
        enable_hierarchical_cache=True,
        hicache_storage_backend="file",
        hicache_storage_dir=str(tmp_path),
        hicache_storage_prefetch_policy="wait_complete",
    )
    tiers = functools.partial(make_tiers, options, started, open_store(options), lambda: None)
    scheduler = Scheduler(started.runner.capacity, started.model, SchedulerOptions(), NO_TRANSFERS, FakeGuides(), tiers)

    def ask():
        answer, deadline_s = Answer(Submit(rid="", attempt=0, request=REQUEST)), time.monotonic() + DEADLINE_S
        scheduler.add(b"", answer.submit)
        while not (scheduler.is_idle and scheduler.tiers.status().num_stored_tokens >= 128):
            assert time.monotonic() < deadline_s
            scheduler.on_tiers(scheduler.tiers.poll())
            if plan := scheduler.plan_step():
                scheduler.commit(started.runner.submit(plan).result())
            time.sleep(0.001)
        for output in scheduler.take_outputs()[b""]:
            answer.hear(output)
        return answer.cached_tokens, answer.records

    ask()
    cached_tokens, records = ask()
    assert cached_tokens == CachedTokens(device=128)
    for flush, source in ((scheduler.cache.flush, "host"), (scheduler.flush, "storage")):
        flush()
        for _, pages in started.page_memory.caches.values():
            pages.fill_(float("nan"))
        assert ask() == (CachedTokens(**{source: 128}), records)
    scheduler.check_idle()


def test_the_summary_of_memory_has_the_pools_that_there_are(family_folder, tmp_path, caplog):
    write_pooler(tmp_path, "BertModel")
    with caplog.at_level(logging.INFO):
        start(family_folder("gemma3"), max_total_tokens=1024, swa_full_tokens_ratio=0.25)
        start(tmp_path)
    hybrid, encoder = (message for message in caplog.messages if message.startswith("Memory on"))
    assert "KV pool of 1,024 tokens, and 272 in sliding layers: " in hybrid
    assert "KV" not in encoder
