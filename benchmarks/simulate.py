"""Compares routing policies, and ratios of prefill to decode, in a simulation. docs/routing.md has the method.

python benchmarks/simulate.py policies --workers 8 --window 600
python benchmarks/simulate.py ratios --trace documents
"""

import argparse
import dataclasses
import gc
from pathlib import Path
from typing import get_args

import numpy as np

from simulation.service import Figures, Setup, at_concurrency, at_rate
from simulation.steps import StepTimes
from simulation.traces import TRACES
from splitserve.options import RoutingOptions, SchedulerOptions
from splitserve.options.parallel import RoutingPolicy

SHARE_OF_SATURATION = 0.7
REQUESTS_PER_WORKER = (64, 128)  # the better of these saturates it
NUM_BISECTIONS = 6


def saturation_rate(setup: Setup) -> float:
    num_workers = sum(setup.workers.values())
    return max(at_concurrency(setup, count * num_workers).requests_per_s for count in REQUESTS_PER_WORKER)


def token_gap_p99_ms(figures: Figures) -> float:
    gaps, counts = zip(*figures.token_gaps_ms.items(), strict=True)
    return float(np.percentile(gaps, 99, weights=counts, method="inverted_cdf"))


def compare_policies(setup: Setup, arguments: argparse.Namespace) -> None:
    def with_policy(policy: RoutingPolicy) -> Setup:
        return dataclasses.replace(setup, routing=RoutingOptions(policy=policy))

    rate = arguments.rate or SHARE_OF_SATURATION * saturation_rate(with_policy("round-robin"))
    print(f"Offering {rate:.1f} requests/s\n", flush=True)
    print("| Policy | Served/s | First token, median | p99 | Token gap, p99 | Cached | Placement, median | p99 |")
    for policy in arguments.policies:
        figures = at_rate(with_policy(policy), rate)
        first, placement = (np.percentile(each, [50, 99]) for each in (figures.first_token_ms, figures.placement_ms))
        print(
            f"| {policy} | {figures.requests_per_s:.1f} | {first[0]:.1f} | {first[1]:.0f} "
            f"| {token_gap_p99_ms(figures):.0f} | {figures.num_cached_tokens / figures.num_prompt_tokens:.0%} "
            f"| {placement[0]:.2f} | {placement[1]:.2f} |",
            flush=True,
        )


def compare_ratios(setup: Setup, arguments: argparse.Namespace) -> None:
    count = arguments.workers
    setups = {
        f"unified, steps of {budget}": dataclasses.replace(
            setup, scheduler=SchedulerOptions(chunked_prefill_size=budget)
        )
        for budget in arguments.budgets
    } | {
        f"{prefill} prefill, {count - prefill} decode": dataclasses.replace(
            setup, workers={"prefill": prefill, "decode": count - prefill}
        )
        for prefill in arguments.prefill
    }
    print("| Workers | Saturated, requests/s | Within the targets |")
    for title, each in setups.items():
        saturation = saturation_rate(each)
        kept, missed = 0.0, saturation
        for _ in range(NUM_BISECTIONS):
            figures = at_rate(each, rate := (kept + missed) / 2)
            is_prompt = np.percentile(figures.first_token_ms, 99) <= arguments.first_token_ms
            kept, missed = (
                (rate, missed) if is_prompt and token_gap_p99_ms(figures) <= arguments.gap_ms else (kept, rate)
            )
        print(f"| {title} | {saturation:.0f} | {kept:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("study", choices=("policies", "ratios"))
    add("--steps", type=Path, default=Path(__file__).parent / "simulation" / "h100-llama-3.1-8b.json")
    add("--trace", choices=TRACES, default="chats")
    add("--workers", type=int, default=8)
    add("--warm-up", type=float, default=Setup.warm_up_s, help="simulated seconds before the window")
    add("--window", type=float, default=Setup.window_s, help="simulated seconds that are measured")
    add("--link-gb-s", type=float, default=Setup.link_gb_s, help="how fast KV leaves a prefill worker")
    add("--policies", nargs="+", choices=get_args(RoutingPolicy), default=get_args(RoutingPolicy))
    add("--rate", type=float, help="requests/s, instead of 70%% of what saturates round-robin")
    add("--budgets", type=int, nargs="*", default=[8192, 512], help="of unified workers' steps")
    add("--prefill", type=int, nargs="*", default=[1, 2, 3, 4, 5], help="numbers of prefill workers")
    add("--first-token-ms", type=float, default=2000, help="the target for the 99th percentile")
    add("--gap-ms", type=float, default=30, help="the same, between two tokens")
    arguments = parser.parse_args()
    times = StepTimes(arguments.steps)
    print(f"The step times fit their table within {np.median(times.errors):.1%}, at worst {times.errors.max():.0%}")
    setup = Setup(times, TRACES[arguments.trace], {"unified": arguments.workers})
    setup = dataclasses.replace(
        setup, link_gb_s=arguments.link_gb_s, warm_up_s=arguments.warm_up, window_s=arguments.window
    )
    gc.set_threshold(100_000)  # all engines share this heap, and walking it would be charged to placements
    (compare_policies if arguments.study == "policies" else compare_ratios)(setup, arguments)


if __name__ == "__main__":
    main()
