"""The three workloads, and how each is measured on anything that can generate. Needs only the standard library."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

MAX_TOKEN_ID = 10_000


class Target(Protocol):
    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        """Offer all requests at once, ignoring EOS. Returns how many tokens each got."""


@dataclass(frozen=True)
class EngineTarget:
    """`splitserve.Engine`, or an engine with the same methods."""

    engine: Any
    sampling: dict[str, Any]

    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        settings = [self.sampling | {"max_new_tokens": length, "ignore_eos": True} for length in output_lengths]
        replies = self.engine.generate(input_ids=prompts, sampling_params=settings)
        return [reply["meta_info"]["completion_tokens"] for reply in replies]


class WrongLengthError(Exception):
    """The target did not generate what it was asked to, so its time means nothing."""


class Lengths(NamedTuple):
    prompt: int
    output: int


def _seconds_for(target: Target, requests: list[Lengths]) -> float:
    # Unseeded, so that not even a server that has seen an earlier run holds a prefix.
    prompts = [random.choices(range(MAX_TOKEN_ID + 1), k=request.prompt) for request in requests]
    wanted = [request.output for request in requests]
    start = time.perf_counter()
    produced = target.generate(prompts, wanted)
    elapsed_s = time.perf_counter() - start
    if produced != wanted:
        raise WrongLengthError(f"asked for {sum(wanted)} tokens and got {sum(produced)}")
    return elapsed_s


def throughput_lengths() -> list[Lengths]:
    """The lengths of nano-vllm's benchmark, which draws each prompt's tokens right after its length."""
    generator, prompt_lengths = random.Random(0), []
    for _ in range(256):
        prompt_lengths.append(generator.randint(100, 1024))
        for _ in range(prompt_lengths[-1]):
            generator.randint(0, MAX_TOKEN_ID)
    return [Lengths(length, generator.randint(100, 1024)) for length in prompt_lengths]


def _ms_per_output_token(target: Target) -> float:
    return (_seconds_for(target, [Lengths(128, 256)]) - _seconds_for(target, [Lengths(128, 1)])) / 255 * 1000


def _output_tokens_per_s(target: Target) -> float:
    requests = throughput_lengths()
    return sum(request.output for request in requests) / _seconds_for(target, requests)


def _prompt_tokens_per_s(target: Target) -> float:
    return 16 * 8192 / _seconds_for(target, [Lengths(8192, 1)] * 16)


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str
    run_once: Callable[[Target], float]


WORKLOADS = {
    "W1": Workload("latency", "ms per output token", _ms_per_output_token),
    "W2": Workload("throughput", "output tokens/s", _output_tokens_per_s),
    "W3": Workload("prefill", "prompt tokens/s", _prompt_tokens_per_s),
}


@dataclass(frozen=True)
class Measurement:
    unit: str
    median: float
    runs: list[float]
    warm_up: float


def measure(workload: Workload, target: Target, num_runs: int) -> Measurement:
    warm_up, *runs = (workload.run_once(target) for _ in range(num_runs + 1))
    return Measurement(workload.unit, statistics.median(runs), runs, warm_up)
