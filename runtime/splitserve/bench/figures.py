"""From the times of a run to its figures. These classes are the JSON that `--json` writes, field for field."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from splitserve.bench.client import Exchange
from splitserve.bench.traffic import Pace, Traffic

LATENCIES = {"ttft_ms": "First token", "tpot_ms": "Per output token", "e2e_ms": "Whole answer"}
Targets = Mapping[str, float]  # the most that is good, for some of LATENCIES


@dataclass(frozen=True)
class Request:
    start_s: float  # since the run's first
    ttft_ms: float | None = None
    tpot_ms: float | None = None  # an answer of one token has none
    e2e_ms: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None

    def meets(self, targets: Targets) -> bool:
        return self.error is None and all((getattr(self, name) or 0) <= most for name, most in targets.items())


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        if not values:
            return None
        return cls(float(np.mean(values)), *np.percentile(values, [50, 90, 95, 99, 100]).tolist())


@dataclass(frozen=True)
class Run:
    label: str
    rate: float | None
    concurrency: int | None
    duration_s: float
    num_requests: int
    num_failed: int
    errors: dict[str, int]
    requests_per_s: float
    output_tokens_per_s: float
    prompt_tokens_per_s: float | None
    cached_share: float | None
    goodput_per_s: float | None
    good_share: float | None
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    itl_ms: Spread | None
    e2e_ms: Spread | None
    counts_events_as_tokens: bool
    client_lag_ms: float
    requests: list[Request]


def summarize(traffic: Traffic, pace: Pace, targets: Targets) -> Run:
    """A failed request takes its time and misses every target. It adds to no other figure."""
    start_s = min(exchange.sent_s for exchange in traffic.exchanges)
    duration_s = max(max(exchange.ended_s for exchange in traffic.exchanges) - start_s, 1e-9)
    requests = [_request(exchange, start_s) for exchange in traffic.exchanges]
    answered = [exchange for exchange in traffic.exchanges if exchange.error is None]
    num_good = sum(request.meets(targets) for request in requests)
    prompt_tokens = sum(exchange.prompt_tokens or 0 for exchange in answered)
    cached_tokens = [exchange.cached_tokens for exchange in answered if exchange.cached_tokens is not None]
    gaps_ms = [1000 * (late - early) for each in answered for early, late in itertools.pairwise(each.token_times_s)]
    return Run(
        label=pace.label,
        rate=pace.rate if pace.rate < math.inf else None,
        concurrency=pace.concurrency,
        duration_s=duration_s,
        num_requests=len(requests),
        num_failed=len(requests) - len(answered),
        errors=dict(Counter(request.error for request in requests if request.error).most_common()),
        requests_per_s=len(answered) / duration_s,
        output_tokens_per_s=sum(request.output_tokens or 0 for request in requests) / duration_s,
        prompt_tokens_per_s=prompt_tokens / duration_s if prompt_tokens else None,
        cached_share=sum(cached_tokens) / prompt_tokens if cached_tokens and prompt_tokens else None,
        goodput_per_s=num_good / duration_s if targets else None,
        good_share=num_good / len(requests) if targets else None,
        ttft_ms=Spread.of(values_of(requests, "ttft_ms")),
        tpot_ms=Spread.of(values_of(requests, "tpot_ms")),
        itl_ms=Spread.of(gaps_ms),
        e2e_ms=Spread.of(values_of(requests, "e2e_ms")),
        counts_events_as_tokens=any(exchange.output_tokens is None for exchange in answered),
        client_lag_ms=1000 * traffic.max_lag_s,
        requests=requests,
    )


def values_of(requests: Sequence[Request], latency: str) -> list[float]:
    return [value for request in requests if (value := getattr(request, latency)) is not None]


def _request(exchange: Exchange, run_start_s: float) -> Request:
    start_s = exchange.sent_s - run_start_s
    if exchange.error is not None:
        return Request(start_s, error=exchange.error)
    num_tokens = len(exchange.token_times_s) if exchange.output_tokens is None else exchange.output_tokens
    # To the stream's end and not to its last text, since tokens past an ignored EOS often have none.
    ttft_ms, e2e_ms = (1000 * (moment - exchange.sent_s) for moment in (exchange.token_times_s[0], exchange.ended_s))
    tpot_ms = (e2e_ms - ttft_ms) / (num_tokens - 1) if num_tokens > 1 else None
    return Request(start_s, ttft_ms, tpot_ms, e2e_ms, exchange.prompt_tokens, exchange.cached_tokens, num_tokens)
