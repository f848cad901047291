"""Prometheus metrics of a worker's engines. A router has none, so a sum counts them once."""

import asyncio
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.frontend.catalog import Catalog
from splitserve.frontend.metrics import LABELS, add_distribution
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.status import Distribution, EngineStatus, TierStatus
from splitserve.routing.pool import EnginePool

ENGINE_LABELS = (*LABELS, "tp_rank", "pp_rank", "moe_ep_rank", "dp_rank")
REFRESH_TIMEOUT_S = 1.0

Reader = Callable[[EngineInfo, EngineStatus], float]


def token_usage(info: EngineInfo, status: EngineStatus) -> float:
    return status.num_used_tokens / info.max_total_num_tokens


def utilization(info: EngineInfo, status: EngineStatus) -> float:
    return max(token_usage(info, status), status.num_running / status.max_running if status.max_running else 0.0)


def num_paused(info: EngineInfo, status: EngineStatus) -> int:
    return status.num_running + status.num_queued if status.is_paused else 0


def mean(distribution: Distribution) -> float:
    return distribution.total / max(sum(distribution.counts), 1)


def _prefill_bootstrap(info: EngineInfo, status: EngineStatus) -> int:
    return status.handoffs.sending.num_waiting


GAUGES: dict[str, tuple[str, Reader]] = {
    "num_running_reqs": ("Requests that hold device state.", lambda _, status: status.num_running),
    "num_queue_reqs": ("Requests that wait to run.", lambda _, status: status.num_queued),
    "num_grammar_queue_reqs": ("Those that wait for a grammar.", lambda _, status: status.grammars.num_queued),
    "num_retracted_reqs": ("Those that were preempted.", lambda _, status: status.num_queued_again),
    "num_paused_reqs": ("Requests in a paused engine.", num_paused),
    "num_used_tokens": ("KV tokens that running requests hold.", lambda _, status: status.num_used_tokens),
    "max_total_num_tokens": ("KV tokens in the pool.", lambda info, _: info.max_total_num_tokens),
    "token_usage": ("The pool's used share.", token_usage),
    "utilization": ("That, or the used share of the running requests if it is higher.", utilization),
    "gen_throughput": ("Generated tokens per second.", lambda _, status: status.tokens_per_s),
    "cache_hit_rate": ("The share of prompt tokens found in the cache.", lambda _, status: status.cache_hit_rate),
    "spec_accept_length": (
        "Tokens per pass, if it speculates.",
        lambda _, s: s.drafts.accept_length if s.drafts else 0,
    ),
    "spec_accept_rate": ("The accepted share of drafts.", lambda _, s: s.drafts.accept_rate if s.drafts else 0),
    "total_retracted_reqs": ("Preemptions since the start.", lambda _, status: status.num_preemptions),
    "avg_request_queue_latency": ("The mean of queue_time_seconds.", lambda _, status: mean(status.queue_time_s)),
    "engine_startup_time": ("Seconds that the engine took to start.", lambda _, status: status.startup_s),
    "num_prefill_bootstrap_queue_reqs": ("Handoffs with nothing to send yet.", _prefill_bootstrap),
    "num_prefill_prealloc_queue_reqs": ("The same, by its older name.", _prefill_bootstrap),
    "num_prefill_inflight_queue_reqs": ("Handoffs that are sending.", lambda _, s: s.handoffs.sending.num_moving),
    "num_decode_prealloc_queue_reqs": (
        "Those that lack a peer or room.",
        lambda _, s: s.handoffs.receiving.num_waiting,
    ),
    "num_decode_transfer_queue_reqs": ("Handoffs that are receiving.", lambda _, s: s.handoffs.receiving.num_moving),
}
COUNTERS: dict[str, tuple[str, Reader]] = {
    "num_retracted_requests": ("Preemptions.", lambda _, status: status.num_preemptions),
    "evicted_tokens": ("Cached tokens that had to make room.", lambda _, status: status.num_evicted_tokens),
    "num_transfer_failed_reqs": ("Handoffs that failed.", lambda _, status: status.num_failed_handoffs),
    "num_bootstrap_failed_reqs": ("Those that met no peer.", lambda _, status: status.handoffs.num_never_paired),
    "num_grammar_cache_hit": ("Grammars that needed no compiling.", lambda _, status: status.grammars.num_cache_hits),
    "num_grammar_aborted": ("Grammars that were refused.", lambda _, status: status.grammars.num_failures),
    "num_grammar_timeout": ("Grammars that missed their deadline.", lambda _, status: status.grammars.num_timeouts),
}
HISTOGRAMS: dict[str, tuple[str, Callable[[EngineStatus], Distribution]]] = {
    "queue_time_seconds": ("From a request's arrival to its admission.", lambda status: status.queue_time_s),
    "kv_transfer_latency_ms": ("From a prompt's last step to its handoff's end.", lambda s: s.handoffs.latency_ms),
    "kv_transfer_speed_gb_s": ("The KV sent in that time, per second.", lambda status: status.handoffs.speed_gb_s),
    "grammar_compilation_time_seconds": (
        "The time that a grammar took to compile, with its wait.",
        lambda status: Distribution(counts=[status.grammars.num_compilations], total=status.grammars.compile_s),
    ),
}
TIER_METRICS = {
    "hicache_host_total_tokens": (GaugeMetricFamily, "KV tokens that the host tier can hold.", "max_host_tokens"),
    "hicache_host_used_tokens": (GaugeMetricFamily, "Those that it holds.", "num_host_tokens"),
    "hicache_host_saved_tokens": (CounterMetricFamily, "Tokens copied to the host.", "num_saved_tokens"),
    "load_back_tokens": (CounterMetricFamily, "Tokens copied back to the device.", "num_restored_tokens"),
    "backuped_tokens": (CounterMetricFamily, "Tokens written to storage.", "num_stored_tokens"),
    "prefetched_tokens": (CounterMetricFamily, "Tokens read from storage.", "num_prefetched_tokens"),
}


class EngineCollector(Collector):
    def __init__(self, pool: EnginePool, catalog: Catalog) -> None:
        self._pool = pool
        self._catalog = catalog

    async def refresh(self) -> None:
        """An engine that does not answer keeps the figures of its last heartbeat."""
        fetches = [link.fetch_status(REFRESH_TIMEOUT_S) for link in self._pool.links]
        await asyncio.gather(*fetches, return_exceptions=True)

    def collect(self) -> Iterator[Metric]:
        engines = [
            (link, [self._catalog.model_of(link).name, link.info.role, "0", "0", "0", str(link.info.dp_rank)])
            for link in self._pool.links
        ]
        for family_type, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (description, read) in table.items():
                family = family_type(f"sglang:{name}", description, labels=ENGINE_LABELS)
                for link, labels in engines:
                    family.add_metric(labels, read(link.info, link.status))
                yield family
        for name, (description, read_distribution) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"sglang:{name}", description, labels=ENGINE_LABELS)
            for link, labels in engines:
                add_distribution(histogram, labels, read_distribution(link.status))
            yield histogram
        received = CounterMetricFamily(
            "splitserve:kv_received_bytes", "KV that has come from peers.", labels=(*ENGINE_LABELS, "transport")
        )
        for link, labels in engines:
            for transport, num_bytes in link.status.handoffs.received_bytes.items():
                received.add_metric([*labels, transport], num_bytes)
        yield received
        yield from _tier_metrics([(link.status.tiers, labels) for link, labels in engines if link.status.tiers])


def _tier_metrics(engines: list[tuple[TierStatus, list[str]]]) -> Iterator[Metric]:
    for name, (family_type, description, field) in TIER_METRICS.items():
        family = family_type(f"sglang:{name}", description, labels=ENGINE_LABELS)
        for tiers, labels in engines:
            family.add_metric(labels, getattr(tiers, field))
        yield family
    faults = CounterMetricFamily(
        "splitserve:kv_storage_faults", "Reads and writes of KV that came to nothing.", labels=(*ENGINE_LABELS, "fault")
    )
    for tiers, labels in engines:
        for fault, count in tiers.storage_faults.items():
            faults.add_metric([*labels, fault], count)
    yield faults
