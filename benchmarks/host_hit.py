"""The first token of a long prompt that is computed, that the host tier has and that the device has; and what
write-through costs W2.

    python benchmarks/host_hit.py llama-3.1-8b --hicache-size 32

Flags that it does not know go to the engine that has the tier.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from served import running, url_when_ready
from splitserve.bench.command import main as bench
from splitserve.bench.shapes import SHAPES, write_config

NUM_PROMPT_TOKENS = 8192
NUM_RUNS = 7  # of which the first two are not counted


def first_token(client: httpx.Client, prompt: list[int]) -> tuple[float, dict[str, int]]:
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
    request, start = client.build_request("POST", "/generate", json=body), time.perf_counter()
    reply = client.send(request).raise_for_status()
    return 1000 * (time.perf_counter() - start), reply.json()["meta_info"]["cached_tokens_details"]


def report_first_tokens(url: str) -> None:
    """The pool holds two prompts. In a pool of one, the next prompt would evict each before its copy had ended."""
    prompts = [random.choices(range(1000), k=NUM_PROMPT_TOKENS) for _ in range(NUM_RUNS)]
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        laps = {"computed": [first_token(client, prompt) for prompt in prompts]}
        pairs = [(first_token(client, prompt), first_token(client, prompt)) for prompt in prompts]
    laps["host"], laps["device"] = map(list, zip(*pairs, strict=True))
    medians = {name: statistics.median(ms for ms, _ in runs[2:]) for name, runs in laps.items()}
    for name, runs in laps.items():
        speedup, fewest = medians["computed"] / medians[name], min(cached.get(name, 0) for _, cached in runs[2:])
        print(f"{name}: {medians[name]:.1f} ms, {speedup:.2f} times as fast, with {fewest} cached tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--repeats", default="3", help="Of W2. 0 leaves it out.")
    arguments, flags = parser.parse_known_args()
    flags.append("--enable-hierarchical-cache")
    with tempfile.TemporaryDirectory() as folder:
        write_config(arguments.model, Path(folder))
        model = ["--model-path", folder, "--load-format", "dummy", "--skip-tokenizer-init"]
        with running("serve", *model, "--max-total-tokens", str(2 * NUM_PROMPT_TOKENS + 16), *flags) as server:
            report_first_tokens(url_when_ready(server))
    for engine_flags in ([], flags) if int(arguments.repeats) else ():
        bench(["--model", arguments.model, "--workloads", "W2", "--repeats", arguments.repeats, *engine_flags])


if __name__ == "__main__":
    main()
