"""Prometheus metrics, under SGLang's names wherever it has one, so that its dashboards work."""

import bisect
import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from splitserve.frontend.answer import Answer
from splitserve.frontend.catalog import Catalog
from splitserve.protocol.messages import CachedTokens
from splitserve.routing.dispatch import Dispatcher
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool

FIRST_TOKEN_BUCKETS_S = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
END_TO_END_BUCKETS_S = (*FIRST_TOKEN_BUCKETS_S, 600, 1200, 1800, 2400)
INTER_TOKEN_BUCKETS_S = (
    *(0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08),
    *(0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, float("inf")),
)

ENGINE_GAUGES: dict[str, tuple[str, Callable[[EngineLink], float]]] = {
    "num_running_reqs": ("Requests that hold device state.", lambda link: link.status.num_running),
    "num_queue_reqs": ("Requests that wait to run.", lambda link: link.status.num_queued),
    "num_used_tokens": ("KV tokens that running requests hold.", lambda link: link.status.num_used_tokens),
    "max_total_num_tokens": ("KV tokens in the pool.", lambda link: link.info.max_total_num_tokens),
    "token_usage": (
        "The pool's used share.",
        lambda link: link.status.num_used_tokens / link.info.max_total_num_tokens,
    ),
    "gen_throughput": ("Generated tokens per second.", lambda link: link.status.tokens_per_s),
    "cache_hit_rate": ("The share of prompt tokens found in the cache.", lambda link: link.status.cache_hit_rate),
    "total_retracted_reqs": ("Preemptions since the start.", lambda link: link.status.num_preemptions),
}
ENGINE_COUNTERS: dict[str, tuple[str, Callable[[EngineLink], float]]] = {
    "num_retracted_requests": ("Preemptions.", lambda link: link.status.num_preemptions),
    "num_transfer_failed_reqs": ("Handoffs that failed.", lambda link: link.status.num_failed_handoffs),
}


class Tally:
    """A histogram's counts. Unlike prometheus_client's it takes no lock, and many equal values at once."""

    def __init__(self) -> None:
        self.counts = [0] * len(INTER_TOKEN_BUCKETS_S)
        self.sum_s = 0.0

    def add(self, num_tokens: int, elapsed_s: float) -> None:
        self.counts[bisect.bisect_left(INTER_TOKEN_BUCKETS_S, elapsed_s / num_tokens)] += num_tokens
        self.sum_s += elapsed_s


class InterTokenLatency(Collector):
    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = {}

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(
            "sglang:inter_token_latency_seconds",
            "Time per token after the first.",
            labels=["model_name", "engine_type"],
        )
        bounds = [floatToGoString(bound) for bound in INTER_TOKEN_BUCKETS_S]  # type: ignore[no-untyped-call]
        for labels, tally in self.tallies.items():
            family.add_metric(labels, list(zip(bounds, itertools.accumulate(tally.counts), strict=True)), tally.sum_s)
        yield family


class Metrics:
    """What this frontend's own clients have seen."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        labels = ["model_name", "engine_type"]
        by_mode = [*labels, "is_streaming"]
        self.requests = Counter("sglang:num_requests", "Ended requests.", by_mode, registry=registry)
        self.aborted = Counter(
            "sglang:num_aborted_requests", "Requests that were cut short.", labels, registry=registry
        )
        self.prompt_tokens = Counter("sglang:prompt_tokens", "Their prompt tokens.", by_mode, registry=registry)
        self.generation_tokens = Counter("sglang:generation_tokens", "Their new tokens.", by_mode, registry=registry)
        self.cached_tokens = Counter(
            "sglang:cached_tokens", "Prompt tokens not computed.", [*labels, "cache_source"], registry=registry
        )
        self.first_token = Histogram(
            "sglang:time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            by_mode,
            buckets=FIRST_TOKEN_BUCKETS_S,
            registry=registry,
        )
        self.end_to_end = Histogram(
            "sglang:e2e_request_latency_seconds",
            "From a request's arrival to its last token.",
            by_mode,
            buckets=END_TO_END_BUCKETS_S,
            registry=registry,
        )
        self.inter_token = InterTokenLatency()
        registry.register(self.inter_token)


class RequestMetrics:
    """`Metrics` with one call's labels filled in."""

    def __init__(self, metrics: Metrics, model_name: str, engine_type: str, *, is_streaming: bool) -> None:
        self._metrics = metrics
        self._labels = (model_name, engine_type)
        self._by_mode = (*self._labels, "true" if is_streaming else "false")
        self._inter_token = metrics.inter_token.tallies.setdefault(self._labels, Tally())

    def time_tokens(self, num_before: int, num_now: int, elapsed_s: float) -> None:
        if num_now == num_before:
            return
        if num_before:
            self._inter_token.add(num_now - num_before, elapsed_s)
        else:
            self._metrics.first_token.labels(*self._by_mode).observe(elapsed_s)

    def count_request(self, answer: Answer, *, is_aborted: bool) -> None:
        metrics = self._metrics
        metrics.requests.labels(*self._by_mode).inc()
        metrics.prompt_tokens.labels(*self._by_mode).inc(answer.num_prompt_tokens)
        metrics.generation_tokens.labels(*self._by_mode).inc(answer.num_tokens)
        for source in CachedTokens.__struct_fields__:
            metrics.cached_tokens.labels(*self._labels, source).inc(getattr(answer.generation.cached_tokens, source))
        if is_aborted:
            metrics.aborted.labels(*self._labels).inc()
        else:
            metrics.end_to_end.labels(*self._by_mode).observe(answer.read_at - answer.arrived_at)


class EngineCollector(Collector):
    """The engines' state as of their last heartbeat. Only a worker has this, so a service's sum counts each once."""

    def __init__(self, pool: EnginePool, catalog: Catalog) -> None:
        self._pool = pool
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        names = ["model_name", "engine_type", "tp_rank", "pp_rank", "moe_ep_rank", "dp_rank"]
        for family_type, table in ((GaugeMetricFamily, ENGINE_GAUGES), (CounterMetricFamily, ENGINE_COUNTERS)):
            for name, (description, read) in table.items():
                family = family_type(f"sglang:{name}", description, labels=names)
                for link in self._pool.links:
                    labels = [self._catalog.model_of(link).name, link.info.role, "0", "0", "0", str(link.info.dp_rank)]
                    family.add_metric(labels, read(link))
                yield family


class RoutingCollector(Collector):
    def __init__(self, pool: EnginePool, dispatcher: Dispatcher, count_held: Callable[[], int]) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._count_held = count_held

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("splitserve:ready_engines", "Engines that take work.", len(self._pool.ready_links))
        yield GaugeMetricFamily("splitserve:held_requests", "Requests that wait for a worker.", self._count_held())
        yield CounterMetricFamily("splitserve:resumed_requests", "Resumptions.", self._dispatcher.num_resumed)
