"""A picture of a benchmark: how figures change over a sweep, or how one run's latencies are spread."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from splitserve.bench.figures import LATENCIES, Run, Targets, values_of

PERCENTILES = {"p50": ("#0072b2", "o"), "p90": ("#e69f00", "s"), "p99": ("#d55e00", "^")}
PLAIN, GOOD = "#0072b2", "#009e73"
TARGET_LINE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1, "label": "target"}


def write_plot(path: Path, title: str, runs: Sequence[Run], targets: Targets) -> None:
    draw(title, runs, targets).savefig(path, dpi=120)


def draw(title: str, runs: Sequence[Run], targets: Targets) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    overview, *panels = (figure.add_subplot(2, 2, index) for index in range(1, 5))
    if len(runs) == 1:
        figure.suptitle(f"{title}, {runs[0].label}", parse_math=False)
        _draw_timeline(overview, runs[0], targets)
    else:
        figure.suptitle(title, parse_math=False)
        _draw_throughput(overview, runs)
    for axes, (latency, name) in zip(panels, LATENCIES.items(), strict=True):
        axes.set_title(name)
        if len(runs) == 1:
            _draw_distribution(axes, values_of(runs[0].requests, latency), targets.get(latency))
        else:
            _draw_percentiles(axes, runs, latency, targets.get(latency))
    for axes in figure.axes:
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
    return figure


def _draw_throughput(axes: Axes, runs: Sequence[Run]) -> None:
    axes.plot([run.requests_per_s for run in runs], color=PLAIN, marker="o", label="answered")
    if runs[0].goodput_per_s is not None:
        axes.plot([run.goodput_per_s or 0 for run in runs], color=GOOD, marker="s", label="within the targets")
    axes.set(title="Throughput", ylabel="requests/s")
    _label_runs(axes, runs)


def _draw_percentiles(axes: Axes, runs: Sequence[Run], latency: str, target: float | None) -> None:
    for name, (color, marker) in PERCENTILES.items():
        values = [getattr(getattr(run, latency), name, math.nan) for run in runs]
        axes.plot(values, color=color, marker=marker, label=name)
    if target is not None:
        axes.axhline(target, **TARGET_LINE)
    axes.set_ylabel("ms")
    _label_runs(axes, runs)


def _label_runs(axes: Axes, runs: Sequence[Run]) -> None:
    """Evenly spaced, since "all at once" has no place on a scale."""
    labels = [f"{run.concurrency or run.rate:g}" if run.concurrency or run.rate else "all at once" for run in runs]
    axes.set_xticks(range(len(runs)), labels)
    axes.set_xlabel("open at a time" if runs[0].concurrency else "arrivals per second")


def _draw_timeline(axes: Axes, run: Run, targets: Targets) -> None:
    for is_good, color, label in ((True, PLAIN, "answered"), (False, PERCENTILES["p99"][0], "missed a target")):
        rows = [(row, each) for row, each in enumerate(run.requests) if each.e2e_ms and each.meets(targets) == is_good]
        if rows:
            starts = [each.start_s for _, each in rows]
            ends = [each.start_s + (each.e2e_ms or 0) / 1000 for _, each in rows]
            axes.hlines([row + 1 for row, _ in rows], starts, ends, color=color, label=label)
    if failed := [(each.start_s, row + 1) for row, each in enumerate(run.requests) if each.error]:
        axes.plot(*zip(*failed, strict=True), "kx", label="failed")
    axes.set(title="Requests", xlabel="seconds", ylabel="in the order of their starts")


def _draw_distribution(axes: Axes, values: Sequence[float], target: float | None) -> None:
    if values:
        axes.ecdf(values, color=PLAIN)
    if target is not None:
        axes.axvline(target, **TARGET_LINE)
    axes.set(xlabel="ms", ylabel="answers at least this fast", ylim=(0, 1.03))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
