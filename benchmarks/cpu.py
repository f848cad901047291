"""Compares decoding on the CPU with transformers, in bfloat16, on all cores that this process may use.

python benchmarks/cpu.py
"""

import argparse
import random
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import splitserve
from splitserve.bench.workloads import MAX_TOKEN_ID, EngineTarget, Target

PROMPT_TOKENS, OUTPUT_TOKENS = 32, 65


class TransformersTarget:
    def __init__(self, model_path: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16)

    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        token_ids = torch.tensor(prompts)
        settings = {"max_new_tokens": max(output_lengths), "do_sample": False, "eos_token_id": None}
        outputs = self._model.generate(token_ids, attention_mask=torch.ones_like(token_ids), **settings)
        return [outputs.shape[1] - PROMPT_TOKENS] * len(prompts)


def seconds(target: Target, num_requests: int, num_tokens: int) -> float:
    prompts = [random.choices(range(MAX_TOKEN_ID), k=PROMPT_TOKENS) for _ in range(num_requests)]
    start = time.perf_counter()
    assert target.generate(prompts, [num_tokens] * num_requests) == [num_tokens] * num_requests
    return time.perf_counter() - start


def decoded_tokens_per_s(target: Target, num_requests: int) -> float:
    decode_s = seconds(target, num_requests, OUTPUT_TOKENS) - seconds(target, num_requests, 1)
    return num_requests * (OUTPUT_TOKENS - 1) / decode_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with splitserve.Engine(model_path=arguments.model, dtype="bfloat16", device="cpu") as engine:
        targets: list[Target] = [EngineTarget(engine, {"temperature": 0}), TransformersTarget(arguments.model)]
        for num_requests in (1, 16):
            for target in targets:
                seconds(target, num_requests, 4)
            # In turn, so that a drifting machine favours neither.
            runs = [[decoded_tokens_per_s(each, num_requests) for each in targets] for _ in range(arguments.repeats)]
            ours, theirs = (statistics.median(figures) for figures in zip(*runs, strict=True))
            print(f"{num_requests} at once: {ours:.1f} tokens/s, transformers {theirs:.1f}: {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
