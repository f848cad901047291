"""A run's figures as text."""

import dataclasses
from collections.abc import Sequence

from splitserve.bench.figures import LATENCIES, Run, Spread

MAX_SHOWN_ERRORS = 3
NOTABLE_LAG_MS = 50
ROWS = LATENCIES | {"itl_ms": "Between events"}


def describe_run(run: Run) -> str:
    rates = [f"{figure(run.requests_per_s)} requests/s", f"{figure(run.output_tokens_per_s)} output tokens/s"]
    if run.prompt_tokens_per_s is not None:
        cached = "" if run.cached_share is None else f", {run.cached_share:.0%} of them cached"
        rates.append(f"{figure(run.prompt_tokens_per_s)} prompt tokens/s{cached}")
    lines = [f"{run.num_requests - run.num_failed} of {run.num_requests} answered in {run.duration_s:.1f} s"]
    lines.append(", ".join(rates))
    if run.goodput_per_s is not None:
        lines.append(f"Goodput: {figure(run.goodput_per_s)} requests/s, {run.good_share:.0%} of all requests")
    lines.append(_row("ms", [field.name for field in dataclasses.fields(Spread)]))
    for name, title in ROWS.items():
        if spread := getattr(run, name):
            lines.append(_row(title, [figure(value) for value in dataclasses.astuple(spread)]))
    lines += [f"{count} failed: {error}" for error, count in list(run.errors.items())[:MAX_SHOWN_ERRORS]]
    if run.counts_events_as_tokens:
        lines.append("The server gave no usage, so each event counts as one token.")
    if run.client_lag_ms > NOTABLE_LAG_MS:
        lines.append(f"This client fell up to {run.client_lag_ms:,.0f} ms behind, which the latencies may include.")
    return f"\n{run.label}: " + "\n  ".join(lines)


def describe_sweep(runs: Sequence[Run]) -> str:
    lines = [_row("", ["req/s", "tokens/s", "goodput", "TTFT p99", "TPOT p99", "failed"])]
    for run in runs:
        tails = [spread.p99 if spread else None for spread in (run.ttft_ms, run.tpot_ms)]
        values = (run.requests_per_s, run.output_tokens_per_s, run.goodput_per_s, *tails)
        lines.append(
            _row(run.label, [*("-" if each is None else figure(each) for each in values), str(run.num_failed)])
        )
    return "\n" + "\n".join(lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _row(title: str, cells: Sequence[str]) -> str:
    return f"{title:<17}" + "".join(f"{cell:>10}" for cell in cells)
