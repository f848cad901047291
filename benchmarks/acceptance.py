"""Tokens per verification pass on 50 chat prompts: greedy, with a chain of four drafts that never shrinks.

python benchmarks/acceptance.py --model-path M --speculative-draft-model-path DRAFT
python benchmarks/acceptance.py --model-path M --speculative-algorithm NGRAM

Flags that are not listed go to the engine.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from splitserve.frontend.tokenizer import Tokenizer
from splitserve.launch.offline import Engine
from splitserve.loading.source import ModelSource
from splitserve.options import ServeOptions, add_flags

PROMPTS = Path(__file__).with_name("acceptance_prompts.txt").read_text(encoding="utf-8").splitlines()
PROMPTS_AT_ONCE = 10  # a step has no drafts if it is large, or if a prompt joins it
CHAIN: dict[str, Any] = {
    "speculative_num_steps": 4,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 5,
    "disable_adaptive_speculation": True,
}


def prompt_ids(source: ModelSource) -> list[list[int]]:
    tokenizer = Tokenizer.from_files({name: path.read_bytes() for name, path in source.tokenizer_files().items()})
    chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
    texts = (tokenizer.render(chat, tools=[], continues=False, variables={}) for chat in chats)
    return [tokenizer.encode(text, "prompt", len(text), add_special_tokens=False) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments, engine_flags = parser.parse_known_args()
    engine_parser = argparse.ArgumentParser()
    add_flags(engine_parser, ServeOptions)
    options = CHAIN | vars(engine_parser.parse_args(engine_flags))
    if "model_path" not in options or not options.keys() & {"speculative_algorithm", "speculative_draft_model_path"}:
        parser.error("give --model-path, and --speculative-draft-model-path or --speculative-algorithm")
    with Engine(**options) as engine:
        source = ModelSource.open(options["model_path"], options.get("revision"), options.get("download_dir"))
        sampling = {"temperature": 0, "max_new_tokens": arguments.max_new_tokens}
        prompts, replies = prompt_ids(source), []
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            replies += engine.generate(input_ids=prompts[start : start + PROMPTS_AT_ONCE], sampling_params=sampling)
    # An answer's first token comes from its prompt, and from no verification.
    counts = [(len(reply["output_ids"]) - 1, reply["meta_info"].get("spec_verify_ct", 0)) for reply in replies]
    num_tokens, num_passes = map(sum, zip(*counts, strict=True))
    each = [tokens / passes for tokens, passes in counts if passes]
    print(f"{num_tokens / num_passes:.3f} tokens a pass: {num_tokens:,} tokens in {num_passes:,} passes")
    print(f"By prompt: least {min(each):.2f}, median {statistics.median(each):.2f}, most {max(each):.2f}")


if __name__ == "__main__":
    main()
