"""Ranks the tiles of the attention kernels. The best go into `decode_attention.py` and `prefill_attention.py`.

python benchmarks/tune_attention.py llama-3.1-8b qwen3-0.6b
"""

import argparse
import dataclasses
import itertools
from collections.abc import Sequence

from splitserve.runner.kv_pool import FP8_TYPES
from splitserve_kernels.decode_attention import DecodeTiles
from splitserve_kernels.prefill_attention import PrefillTiles
from step_timer import Trial, compile_in_parallel, lengths_when_left, microseconds

# Tokens per tile, warps and stages. The page table's loads take half of the stages.
DECODE_KERNELS = [
    (32, 1, 1),
    (64, 4, 1),
    (128, 4, 1),
    (32, 1, 3),
    (32, 1, 5),
    (32, 1, 7),
    (64, 2, 3),
    (64, 2, 5),
    (64, 4, 5),
]
PREFILL_TILES = [PrefillTiles(128, 64, 4, 3), PrefillTiles(128, 128, 8, 3), PrefillTiles(64, 64, 4, 3)]
BATCH_SIZES = (4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)


def decode_tiles(num_entries: int) -> list[DecodeTiles]:
    return [
        DecodeTiles(block, block if num_entries <= 8 else max(block, 64), programs, num_warps, num_stages)
        for (block, num_warps, num_stages), programs in itertools.product(DECODE_KERNELS, (1, 2, 3, 4, 6, 8, 12))
    ]


def cases(name: str) -> dict[str, list[Trial]]:
    decodes = {"1 x 256": [256], "1 x 8192": [8192]} | {f"{n} uneven": lengths_when_left(n) for n in BATCH_SIZES}
    prefills = {"8192": ((0, 8192),), "16 x 512": ((0, 512),) * 16, "2048 after 8192": ((8192, 2048),)}
    return {
        f"decode {title}": [
            Trial(name, tuple((length, 1) for length in each), decode=tiles) for tiles in decode_tiles(len(each))
        ]
        for title, each in decodes.items()
    } | {
        f"prefill {title}": [Trial(name, spans, prefill=tiles) for tiles in (None, *PREFILL_TILES)]
        for title, spans in prefills.items()
    }


def report(title: str, trials: Sequence[Trial]) -> None:
    ranked = sorted(zip(microseconds(trials, 5), trials, strict=True), key=lambda pair: pair[0])
    print(title + ":", ", ".join(f"{tuple(trial.decode or trial.prefill or ())} {us:.0f}" for us, trial in ranked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="benchmark shapes, model folders or hub repositories")
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", *FP8_TYPES])
    arguments = parser.parse_args()
    for name in arguments.models:
        trials = {
            title: [dataclasses.replace(trial, kv_cache_dtype=arguments.kv_cache_dtype) for trial in each]
            for title, each in cases(name).items()
        }
        compile_in_parallel(trials["decode 1 x 256"] + trials["prefill 16 x 512"])
        for title, each in trials.items():
            report(f"{name}, {title}", each)


if __name__ == "__main__":
    main()
