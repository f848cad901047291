"""Shows where the GPU's time goes in each workload, under the profiler.

    python benchmarks/breakdown.py llama-3.1-8b

Chained kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import tempfile
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.runner.startup import start_runner
from splitserve.scheduler.scheduler import Scheduler
from splitserve.scheduler.step import PendingStep

# By a part of the kernel's name; the first match wins.
CATEGORIES = {
    "decode attention": ("_decode_attention",),
    "prefill attention": ("_prefill_attention", "sdpa", "fmha"),
    "linear, ours": ("_matvec", "_matmul", "_sum_splits"),
    "linear, cuBLAS": ("nvjet", "gemm", "cublas", "splitK"),
    "norm, RoPE, activation": ("_rms_norm", "_rotate_and_store", "_gated_activation"),
    "sampling": ("_find_cutoffs", "_best_"),
}


class LocalTarget:
    """The scheduler and the runner in this process, where the profiler can see them."""

    def __init__(self, options: ServeOptions) -> None:
        started = start_runner(options.model, options.runner, options.scheduler)
        self._runner = started.runner
        self._scheduler = Scheduler(started.runner.capacity, started.model, options.scheduler, self, self)  # type: ignore[arg-type]

    def look_up(self, request: object) -> None:
        """No request has a transfer."""

    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        for index, (prompt, length) in enumerate(zip(prompts, output_lengths, strict=True)):
            request = GenerationRequest(prompt_ids=prompt, sampling=Sampling(), max_new_tokens=length)
            self._scheduler.add(b"", Submit(rid=str(index), attempt=0, request=request, report_interval=length))
        in_flight: deque[PendingStep] = deque()
        while not self._scheduler.is_idle:
            if plan := self._scheduler.plan_step():
                in_flight.append(self._runner.submit(plan))
            if not plan or len(in_flight) == 2:
                self._scheduler.commit(in_flight.popleft().result())
        lengths = {
            output.rid: output.position + len(output.token_ids) for output in self._scheduler.take_outputs()[b""]
        }
        return [lengths[str(index)] for index in range(len(prompts))]


def nanoseconds_by_category(kernels: Sequence[tuple[int, int, str]]) -> Counter[str]:
    """`kernels` are (end, start, name), in nanoseconds and in order."""
    totals: Counter[str] = Counter()
    last_end = kernels[0][1]
    for end, start, name in kernels:
        category = next((title for title, parts in CATEGORIES.items() if any(part in name for part in parts)), "other")
        totals["idle"] += max(start - last_end, 0)
        totals[category] += end - max(start, last_end)
        last_end = end
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(arguments.shape, Path(folder))
        target = LocalTarget(from_mapping(ServeOptions, {"model_path": folder, "load_format": "dummy"}))
    for name in arguments.workloads.split(","):
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            figure = WORKLOADS[name].run_once(target)
        events = profiler.profiler.kineto_results.events()
        on_device = (event for event in events if event.device_type().name == "CUDA")
        totals = nanoseconds_by_category(
            sorted((event.end_ns(), event.start_ns(), event.name()) for event in on_device)
        )
        shares = ", ".join(f"{title} {ns / totals.total():.1%}" for title, ns in totals.most_common())
        print(
            f"{arguments.shape} {name}: {figure:,.3f} {WORKLOADS[name].unit}; {totals.total() / 1e6:,.0f} ms: {shares}"
        )


if __name__ == "__main__":
    main()
