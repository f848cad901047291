"""Decoding a mixture of experts, against the time that reading the weights which it touches would take.

python benchmarks/experts.py qwen3-30b-a3b
"""

import argparse
import dataclasses
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from roofline import measure_rates
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.layers.experts import Experts
from splitserve.layers.quantized import held_bytes
from splitserve.options import ModelOptions, RunnerOptions, SchedulerOptions
from splitserve.protocol.requests import Sampling
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.startup import start_runner
from splitserve.scheduler.step import PageGrant, RowSetup, StepPlan
from splitserve_kernels.operands import Choices, Routing

PROMPT_TOKENS, NUM_STEPS = 32, 96


def begin(runner: ModelRunner, batch_size: int) -> StepPlan:
    """Computes distinct prompts. Returns the step that then decodes a token of each."""
    rows, length = range(batch_size), PROMPT_TOKENS + NUM_STEPS
    num_pages, token_ids = -(-length // runner.capacity.page_size), range(runner.forward.model.shape.vocab_size)
    setups = [
        RowSetup(row, random.choices(token_ids, k=PROMPT_TOKENS), 0, Sampling(temperature=1, seed=row)) for row in rows
    ]
    grants = [PageGrant(0, row, 0, range(row * num_pages, (row + 1) * num_pages)) for row in rows]
    runner.submit(StepPlan(setups, grants, rows, [PROMPT_TOKENS] * batch_size, [PROMPT_TOKENS] * batch_size)).result()
    return StepPlan((), (), rows, [1] * batch_size, [length] * batch_size)


def step_seconds(runner: ModelRunner, batch_size: int) -> float:
    plan, start = begin(runner, batch_size), time.perf_counter()
    [runner.submit(plan) for _ in range(NUM_STEPS)][-1].result()
    return (time.perf_counter() - start) / NUM_STEPS


def touched_share(runner: ModelRunner, batch_size: int) -> float:
    """Of a layer's experts in a step, on average. It is counted in a run of its own, without graphs."""
    plan, shares, kernels = begin(runner, batch_size), [], runner.forward.kernels

    def route(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> Choices:
        choices = kernels.route(logits, bias, routing)
        shares.append(len(choices.experts.unique()) / routing.num_experts)
        return choices

    forward = dataclasses.replace(runner.forward, kernels=dataclasses.replace(kernels, route=route))
    for _ in range(NUM_STEPS // 8):
        dataclasses.replace(runner, forward=forward, graphs=StepGraphs()).submit(plan).result()
    return statistics.mean(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    arguments, rates = parser.parse_args(), measure_rates()
    with tempfile.TemporaryDirectory() as folder:
        write_config(arguments.shape, Path(folder))
        options = RunnerOptions(max_total_tokens=16384, cuda_graph_bs=(1, 64))
        limits = SchedulerOptions(max_running_requests=64, chunked_prefill_size=64 * PROMPT_TOKENS)
        runner = start_runner(ModelOptions(folder, load_format="dummy"), options, limits).runner
    assert isinstance(runner, ModelRunner)
    model = runner.forward.model
    mixtures = [layer for layer in model.modules() if isinstance(layer, Experts)]
    expert_bytes = sum(held_bytes(layer.gate_up_proj) + held_bytes(layer.down_proj) for layer in mixtures)
    other_bytes = held_bytes(model) - expert_bytes - (0 if model.shape.tied_head else held_bytes(model.embed_tokens))
    for batch_size in (1, 64):
        share, seconds = touched_share(runner, batch_size), min(step_seconds(runner, batch_size) for _ in range(3))
        figures = {
            "step_ms": round(seconds * 1000, 2),
            "experts_touched": round(share * len(mixtures[0].gate.weight), 1),
            "share_of_roofline": round((other_bytes + share * expert_bytes) / rates.bytes_per_s / seconds, 2),
        }
        print(json.dumps({"gpu": rates.gpu, "shape": arguments.shape, "batch_size": batch_size} | figures))


if __name__ == "__main__":
    main()
