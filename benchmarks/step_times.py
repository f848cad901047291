"""Times an engine's steps over a grid of shapes, for the simulator.

python benchmarks/step_times.py llama-3.1-8b benchmarks/simulation/h100-llama-3.1-8b.json
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from splitserve.bench.shapes import SHAPES, write_config
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.requests import Sampling
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.startup import start_runner
from splitserve.scheduler.step import PageGrant, RowSetup, StepPlan

DECODES = [(0, 0), *itertools.product((1, 16, 64, 128, 255), (1024, 4096))]  # requests, and the length of each
PROMPTS = [(0, 0), (64, 2048), (256, 0), (256, 4096), (1000, 0), (1000, 4096), (3000, 0), (3000, 3000), (7900, 0)]
NUM_STEPS = 6


def milliseconds(runner: ModelRunner, num_decodes: int, length: int, num_new: int, num_cached: int) -> float:
    """From one result to the next, with two steps in flight as in the engine. So the host's share counts too."""
    capacity = runner.capacity
    spans = [(length - 1, 1)] * num_decodes + [(num_cached, num_new)] * (num_new > 0)
    setups, grants = [], []
    for row, (cached, new) in enumerate(spans):
        setups.append(RowSetup(row, random.choices(range(1000), k=cached + new), cached, Sampling()))
        num_pages = (cached + new + NUM_STEPS) // capacity.page_size + 1
        grants.append(PageGrant(0, row, 0, random.choices(range(capacity.groups[0].num_pages), k=num_pages)))
    rows, new_tokens = range(len(spans)), [new for _, new in spans]
    lengths = [cached + new + NUM_STEPS * (row < num_decodes) for row, (cached, new) in enumerate(spans)]
    pending, ends = runner.submit(StepPlan(setups, grants, rows, new_tokens, lengths)), []
    for _ in range(NUM_STEPS - 1):
        following = runner.submit(StepPlan(setups[num_decodes:], grants[num_decodes:], rows, new_tokens, lengths))
        pending.result()
        ends.append(time.perf_counter())
        pending = following
    pending.result()
    return 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(arguments.shape, Path(folder))
        options = from_mapping(ServeOptions, {"model_path": folder, "load_format": "dummy"})
        runner = start_runner(options.model, options.runner, options.scheduler).runner
    assert isinstance(runner, ModelRunner)
    for cache in runner.forward.pool.caches.values():
        cache.pages.normal_()
    shapes = [(*decodes, *prompt) for decodes in DECODES for prompt in PROMPTS if decodes[0] or prompt[0]]
    (group,) = runner.capacity.groups
    table = {
        "device": torch.cuda.get_device_name(),
        "model": arguments.shape,
        "pool_tokens": group.num_pages * runner.capacity.page_size,
        "token_bytes": group.page_bytes // runner.capacity.page_size,
        "columns": ["decodes", "their length", "new prompt tokens", "cached prompt tokens", "ms"],
        "steps": [[*shape, round(milliseconds(runner, *shape), 2)] for shape in shapes],
    }
    arguments.output.write_text(json.dumps(table).replace("], [", "],\n [").replace(', "', ',\n"') + "\n")


if __name__ == "__main__":
    main()
