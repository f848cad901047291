"""Prometheus metrics of a frontend's own requests. They have SGLang's names, so that its dashboards work."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from splitserve.frontend.answer import Answer
from splitserve.frontend.pairing import NO_TRANSFER_HOST
from splitserve.frontend.serving import Serving
from splitserve.options import MetricsOptions
from splitserve.protocol.messages import CachedTokens
from splitserve.protocol.status import Distribution
from splitserve.protocol.tally import Tally

FIRST_TOKEN_BOUNDS_S = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
END_TO_END_BOUNDS_S = (*FIRST_TOKEN_BOUNDS_S, 600, 1200, 1800, 2400)
INTER_TOKEN_BOUNDS_S = (
    *(0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08),
    *(0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8),
)
TOKEN_COUNT_BOUNDS = (
    *(100, 300, 500, 700, 1000, 1500, *range(2000, 10_000, 1000), *range(10_000, 30_000, 2500), 30_000, 35_000),
    *(40_000, 60_000, 80_000, 100_000, 200_000, 300_000, 400_000, 600_000, 800_000, 1_000_000, 1_100_000),
)

LABELS = ("model_name", "engine_type")
LABELS_BY_MODE = (*LABELS, "is_streaming")


def add_distribution(family: HistogramMetricFamily, labels: Sequence[str], distribution: Distribution) -> None:
    bounds = [floatToGoString(bound) for bound in (*distribution.bounds, "inf")]  # type: ignore[no-untyped-call]
    buckets = list(zip(bounds, itertools.accumulate(distribution.counts), strict=True))
    family.add_metric(labels, buckets, distribution.total)


class Tallies(Collector):
    """A histogram that is cheap enough to be fed for each token."""

    def __init__(self, name: str, description: str, labels: Sequence[str], bounds: Sequence[float]) -> None:
        self._name, self._description, self._labels, self._bounds = name, description, labels, bounds
        self._tallies: dict[tuple[str, ...], Tally] = {}

    def labels(self, *values: str) -> Tally:
        if values not in self._tallies:
            self._tallies[values] = Tally(self._bounds)
        return self._tallies[values]

    def count_and_sum(self) -> tuple[int, float]:
        """Over all labels."""
        distributions = [tally.snapshot() for tally in self._tallies.values()]
        return sum(sum(each.counts) for each in distributions), sum(each.total for each in distributions)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labels)
        for values, tally in self._tallies.items():
            add_distribution(family, values, tally.snapshot())
        yield family


class _Registry(CollectorRegistry):
    """Shows what SGLang's does: no creation times, and no metric before its first sample.

    sglang-router takes an empty metric for one without labels, and then refuses to merge its workers' metrics.
    """

    def collect(self) -> Iterator[Metric]:
        for family in super().collect():
            family.samples = [sample for sample in family.samples if sample.name != f"{family.name}_created"]
            if family.samples:
                yield family


class Metrics:
    """What this frontend's own clients have seen."""

    def __init__(self, options: MetricsOptions) -> None:
        self.registry = _Registry()
        self.refreshers: list[Callable[[], Awaitable[None]]] = []  # of collectors that have to ask another process
        self.requests = self._counter("num_requests", "Ended requests.", LABELS_BY_MODE)
        self.aborted = self._counter("num_aborted_requests", "Those that were cut short.", LABELS)
        self.structured = self._counter("num_so_requests", "Those that had a grammar.", LABELS)
        self.prompt_tokens = self._counter("prompt_tokens", "Their prompt tokens.", LABELS_BY_MODE)
        self.generation_tokens = self._counter("generation_tokens", "Their new tokens.", LABELS_BY_MODE)
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens not computed.", (*LABELS, "cache_source"))
        self.first_token = self._histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            LABELS_BY_MODE,
            options.bounds("bucket_time_to_first_token") or FIRST_TOKEN_BOUNDS_S,
        )
        self.inter_token = self._histogram(
            "inter_token_latency_seconds",
            "Time per token after the first.",
            LABELS,
            options.bounds("bucket_inter_token_latency") or INTER_TOKEN_BOUNDS_S,
        )
        self.end_to_end = self._histogram(
            "e2e_request_latency_seconds",
            "From a request's arrival to its last token.",
            LABELS_BY_MODE,
            options.bounds("bucket_e2e_request_latency") or END_TO_END_BOUNDS_S,
        )
        self.prompt_lengths = self._histogram(
            "prompt_tokens_histogram",
            "The prompt tokens of each request.",
            LABELS,
            options.bounds("prompt_tokens_buckets") or TOKEN_COUNT_BOUNDS,
        )
        self.answer_lengths = self._histogram(
            "generation_tokens_histogram",
            "The new tokens of each request.",
            LABELS,
            options.bounds("generation_tokens_buckets") or TOKEN_COUNT_BOUNDS,
        )
        self.http_requests = self._counter("http_requests", "HTTP requests.", ("endpoint", "method"))
        self.http_responses = self._counter("http_responses", "Their responses.", ("endpoint", "method", "status_code"))

    async def scrape(self) -> bytes:
        for refresh in self.refreshers:
            await refresh()
        return generate_latest(self.registry)

    def _counter(self, name: str, description: str, labels: Sequence[str]) -> Counter:
        return Counter(f"sglang:{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, labels: Sequence[str], bounds: Sequence[float]) -> Tallies:
        tallies = Tallies(f"sglang:{name}", description, labels, bounds)
        self.registry.register(tallies)
        return tallies


class RequestMetrics:
    """`Metrics` with one call's labels filled in."""

    def __init__(self, metrics: Metrics, model_name: str, engine_type: str, *, is_streaming: bool) -> None:
        self._metrics = metrics
        self._is_prefill = engine_type == "prefill"
        self._labels = (model_name, engine_type)
        self._by_mode = (*self._labels, "true" if is_streaming else "false")
        self._inter_token = metrics.inter_token.labels(*self._labels)

    def time_tokens(self, answer: Answer, num_before: int, elapsed_s: float) -> None:
        num_new = answer.num_tokens - num_before
        if not num_new or not self._counts(answer.query.serving):
            return
        if num_before:
            self._inter_token.add(elapsed_s / num_new, num_new)
        else:
            self._metrics.first_token.labels(*self._by_mode).add(elapsed_s)

    def count_request(self, answer: Answer, *, is_aborted: bool) -> None:
        if not self._counts(answer.query.serving):
            return
        metrics, shaping = self._metrics, answer.generation.request.shaping
        metrics.requests.labels(*self._by_mode).inc()
        metrics.aborted.labels(*self._labels).inc(is_aborted)
        metrics.structured.labels(*self._labels).inc(shaping is not None and shaping.grammar is not None)
        metrics.prompt_tokens.labels(*self._by_mode).inc(answer.num_prompt_tokens)
        metrics.generation_tokens.labels(*self._by_mode).inc(answer.num_tokens)
        metrics.prompt_lengths.labels(*self._labels).add(answer.num_prompt_tokens)
        metrics.answer_lengths.labels(*self._labels).add(answer.num_tokens)
        for source in CachedTokens.__struct_fields__:
            metrics.cached_tokens.labels(*self._labels, source).inc(getattr(answer.generation.cached_tokens, source))
        if not is_aborted:
            metrics.end_to_end.labels(*self._by_mode).add(answer.read_at - answer.arrived_at)

    def _counts(self, serving: Serving) -> bool:
        """Another router sends one request to both workers of a pair, and it is decode that answers."""
        is_sending = self._is_prefill and serving.bootstrap is not None and serving.bootstrap.host != NO_TRANSFER_HOST
        return serving.log_metrics and not is_sending
