"""The perplexity of a text under the engine's own prompt logprobs. Flags that are not listed go to the engine.

python benchmarks/perplexity.py TEXT_FILE --model-path HuggingFaceTB/SmolLM2-135M-Instruct --torchao-config int8wo
"""

import argparse
import math
import statistics
from pathlib import Path

from splitserve.launch.offline import Engine
from splitserve.options import ServeOptions, add_flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--piece-chars", type=int, default=2000, help="each piece is a prompt of its own")
    parser.add_argument("--pieces", type=int, default=8, help="from the start of the text")
    arguments, engine_flags = parser.parse_known_args()
    engine_parser = argparse.ArgumentParser()
    add_flags(engine_parser, ServeOptions)
    text, size = " ".join(arguments.text_file.read_text().split()), arguments.piece_chars
    pieces = [text[start : start + size] for start in range(0, len(text), size)][: arguments.pieces]
    with Engine(**vars(engine_parser.parse_args(engine_flags))) as engine:
        replies = engine.generate(pieces, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    logprobs = [logprob for reply in replies for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
