"""What double sparsity saves and costs. Flags that are not listed go to the engine: run with and without its own.

python benchmarks/sparsity.py speed --model-path llama-3.1-8b [--enable-double-sparsity]
python benchmarks/sparsity.py perplexity --text-file FILE --model-path MODEL [--enable-double-sparsity ...]

Prompt logprobs would come from dense attention. So each prompt is followed by its text's own tokens, one step each.
A benchmark shape gets dummy weights and random channels.
"""

import argparse
import json
import math
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from splitserve.bench.shapes import SHAPES, write_config
from splitserve.loading.channels import format_channel_file
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ModelOptions, ServeOptions, add_flags, from_mapping
from splitserve.options.parsing import given_values
from splitserve.protocol.requests import Sampling
from splitserve.runner.layout import StepLayout
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.startup import start_runner
from splitserve.scheduler.step import PageGrant, RowSetup, StepPlan


def made_up_model(shape_name: str, folder: Path, is_sparse: bool) -> dict[str, str]:
    write_config(shape_name, folder)
    values = {"model_path": str(folder), "load_format": "dummy"}
    if is_sparse:
        shape = Checkpoint.fetch(ModelOptions(str(folder), load_format="dummy")).outline().shape
        rankings = torch.rand(shape.num_layers, shape.num_kv_heads, shape.head_dim).argsort()
        (folder / "channels.json").write_text(format_channel_file([{"qk": layer} for layer in rankings]))
        values["ds_channel_config_path"] = str(folder / "channels.json")
    return values


def compute_prompts(runner: ModelRunner, texts: list[list[int]], num_prompt_tokens: int) -> StepPlan:
    """Returns the step that then computes the next token of each text."""
    capacity, num_pages = runner.capacity, math.ceil(len(texts[0]) / runner.capacity.page_size)
    if len(texts[0]) > capacity.context_length or len(texts) * num_pages > capacity.groups[0].num_pages:
        raise SystemExit("the requests do not fit the context or the KV pool")
    for row, token_ids in enumerate(texts):
        pages = range(row * num_pages, (row + 1) * num_pages)
        setups = [RowSetup(row, token_ids, 0, Sampling(), num_prompt_tokens=num_prompt_tokens)]
        grants = [PageGrant(group, row, 0, pages) for group in range(len(capacity.groups))]
        for start in range(0, num_prompt_tokens, capacity.max_step_tokens):
            end = min(start + capacity.max_step_tokens, num_prompt_tokens)
            runner.submit(StepPlan(setups, grants, [row], [end - start], [end])).result()
            setups, grants = [], []
    return StepPlan((), (), range(len(texts)), [1] * len(texts), [len(texts[0])] * len(texts))


def speed(runner: ModelRunner, plan: StepPlan, num_steps: int) -> dict[str, Any]:
    start = time.perf_counter()
    [runner.submit(plan) for _ in range(num_steps)][-1].result()
    return {"step_ms": round((time.perf_counter() - start) / num_steps * 1000, 2)}


def perplexity(runner: ModelRunner, plan: StepPlan, targets: torch.Tensor) -> dict[str, Any]:
    forward, losses = runner.forward, []
    for token_ids in targets.T.to(forward.pool.device):
        computed = forward.compute(StepLayout.of(plan).upload(forward.pool.device))
        losses.append(torch.nn.functional.cross_entropy(computed.logits.float(), token_ids))
        forward.finish(computed)  # a row that knows its next token ignores the sample
    return {"perplexity": round(float(torch.stack(losses).mean().exp()), 3), "scored_tokens": targets.numel()}


def main() -> None:
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("measure", choices=("speed", "perplexity"))
    parser.add_argument("--text-file", type=Path, help="without one, the tokens are random")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=32768)
    parser.add_argument("--steps", type=int, default=128)
    add_flags(parser, ServeOptions)
    flags = parser.parse_args()
    length = flags.prompt_tokens + flags.steps + 1
    values = {"max_running_requests": flags.requests, "disable_hybrid_swa_memory": True}
    values |= given_values(ServeOptions, flags)
    with tempfile.TemporaryDirectory() as folder:
        if flags.model_path in SHAPES:
            values |= made_up_model(flags.model_path, Path(folder), "enable_double_sparsity" in values)
        options = from_mapping(ServeOptions, values)
        started = start_runner(options.model, options.runner, options.scheduler)
    runner, num_tokens = started.runner, flags.requests * length
    assert isinstance(runner, ModelRunner)
    if flags.text_file:
        tokenizer = AutoTokenizer.from_pretrained(started.tokenizer_files["config.json"].parent)
        token_ids = tokenizer.encode(" ".join(flags.text_file.read_text().split()))[:num_tokens]
    else:
        token_ids = random.choices(range(started.model.vocab_size), k=num_tokens)
    if len(token_ids) < num_tokens:
        raise SystemExit(f"{flags.text_file} has {len(token_ids)} tokens, and these requests need {num_tokens}")
    texts = torch.tensor(token_ids).view(flags.requests, length)
    plan = compute_prompts(runner, texts.tolist(), flags.prompt_tokens)
    if flags.measure == "speed":
        print(json.dumps(speed(runner, plan, flags.steps)))
    else:
        print(json.dumps(perplexity(runner, plan, texts[:, flags.prompt_tokens + 1 :])))


if __name__ == "__main__":
    main()
