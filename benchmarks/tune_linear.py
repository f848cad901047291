"""Measures the fastest kernel for each linear layer of some models, and adds the choices to the kernels' table.

python benchmarks/tune_linear.py llama-3.1-8b qwen3-0.6b Qwen/Qwen3-8B
"""

import argparse
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import splitserve_kernels
from splitserve_kernels.chaining import num_multiprocessors
from splitserve_kernels.linear_tiles import LinearShape, Tiles, choose_tiles
from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.narrow_matmul import NarrowTiles
from step_timer import NUM_ROWS, Trial, compile_in_parallel, lengths_when_left, microseconds, short_model

TABLE = Path(splitserve_kernels.__file__).with_name("linear_tiles.json")
NARROW_COUNTS = (4, 8)
TOKEN_COUNTS = (1, *NARROW_COUNTS, 16, 32, 64, 128, 192, 256, 512, 2048, 8192)
# cuBLAS or an earlier choice stays unless another is this much faster: each new kernel lengthens a cold start.
MIN_GAIN = 0.002
SHARED_BYTES = 220 * 1024
NARROW_PROGRAMS = ((4, 64), (8, 64), (16, 64), (8, 32), (4, 128), (8, 128))  # warps, and weights for each thread

Column = dict[LinearShape, Tiles]  # for one count of tokens


def linear_shapes(name: str) -> list[LinearShape]:
    model, _, _ = short_model(name, "auto")
    layers = {
        path.rpartition(".")[2]: module for path, module in model.named_modules() if path.endswith(("proj", "head"))
    }
    return [LinearShape(*module.weight.shape, gated=path == "gate_up_proj") for path, module in layers.items()]  # type: ignore[misc]


def matvec_candidates(shape: LinearShape) -> Iterator[Tiles]:
    for outputs, inputs, num_warps in itertools.product((1, 2, 4, 8, 16), (512, 1024, 2048, 4096), (2, 4, 8)):
        weights_per_thread = outputs * (1 + shape.gated) * inputs // (32 * num_warps)
        if inputs <= shape.num_inputs and 32 <= weights_per_thread <= 128 and inputs >= 128 * num_warps:
            yield MatvecTiles(outputs, inputs, num_warps)


def matmul_candidates(shape: LinearShape, num_tokens: int) -> Iterator[Tiles]:
    yield None
    if num_tokens > NUM_ROWS:
        yield from (MatmulTiles(128, 256, 64, 8, stages, persistent=True) for stages in (3, 4))
        yield from (MatmulTiles(128, 128, 64, 4, 5, persistent=True), MatmulTiles(256, 128, 64, 8, 4, persistent=True))
        yield MatmulTiles(128, 128, 64, 4, 3)
        return
    token_blocks = [size for size in (16, 32, 64, 128, 256) if num_tokens / 8 <= size < 2 * num_tokens]
    for tokens, rows, shared_kib in itertools.product(token_blocks, (16, 32, 64, 128, 256), (100, 200)):
        num_tiles = math.ceil(num_tokens / tokens) * math.ceil(shape.num_rows / rows)
        inputs = 256 if tokens + rows <= 64 else 128 if tokens + rows <= 128 else 64
        num_stages = min(8, shared_kib * 1024 // (2 * inputs * (tokens + rows)))
        is_sensible = num_tiles >= 30 and (num_tiles <= 600 or (rows >= 64 and tokens >= min(num_tokens, 128)))
        if is_sensible and num_stages >= 3 and tokens * rows <= 128 * 256:
            yield MatmulTiles(tokens, rows, inputs, 8 if tokens * rows > 128 * 128 else 4, num_stages)


def narrow_candidates(shape: LinearShape, num_tokens: int) -> Iterator[Tiles]:
    """The first suits any shape."""
    for rows, (num_warps, weights_per_thread) in itertools.product((16, 8, 32), NARROW_PROGRAMS):
        inputs = 32 * num_warps * weights_per_thread // rows
        if 64 * num_warps <= inputs <= shape.num_inputs:
            yield NarrowTiles(num_tokens, rows, inputs, num_warps)


def split_candidates(shape: LinearShape, num_tokens: int) -> Iterator[Tiles]:
    """Each fills the GPU in one wave."""
    if shape.gated or num_tokens > NUM_ROWS:
        return
    token_blocks = [size for size in (16, 32, 64, 128, 256) if num_tokens / 4 <= size < 2 * num_tokens]
    for tokens, rows in itertools.product(token_blocks, (64, 128)):
        num_tiles = math.ceil(num_tokens / tokens) * math.ceil(shape.num_rows / rows)
        # Inputs per block, stages and splits: first with one block to a split, then with several.
        ways = [(inputs, 1, math.ceil(shape.num_inputs / inputs)) for inputs in (256, 512, 1024)]
        inputs = 128 if tokens + rows <= 128 else 64
        for shared_kib, num_splits in itertools.product((100, 200), (2, 4, 8)):
            num_stages = min(8, shared_kib * 1024 // (2 * inputs * (tokens + rows)))
            if 3 <= num_stages <= shape.num_inputs / (num_splits * inputs):
                ways.append((inputs, num_stages, num_splits))
        for inputs, num_stages, num_splits in ways:
            room = num_multiprocessors() * min(SHARED_BYTES // (2 * inputs * (tokens + rows) * num_stages), 2)
            if 1 < num_splits <= 12 and 60 <= num_tiles * num_splits <= room:
                yield MatmulTiles(tokens, rows, inputs, 4 * rows // 64, num_stages, num_splits=num_splits)


def candidates(shape: LinearShape, num_tokens: int) -> list[Tiles]:
    if num_tokens == 1:
        return list(matvec_candidates(shape))
    if num_tokens in NARROW_COUNTS:
        return list(narrow_candidates(shape, num_tokens))
    return [*matmul_candidates(shape, num_tokens), *split_candidates(shape, num_tokens)]


def spans_of(num_tokens: int) -> tuple[tuple[int, int], ...]:
    if num_tokens > NUM_ROWS:
        return ((0, 512),) * (num_tokens // 512)
    # Real lengths, since attention decides how much of the next weights is still in L2.
    return ((256, 1),) if num_tokens == 1 else tuple((length, 1) for length in lengths_when_left(num_tokens))


def best_tiles(name: str, count: int, shape: LinearShape, column: Column, settled: Iterable[Tiles] = ()) -> Tiles:
    options = candidates(shape, count)
    trials = [Trial(name, spans_of(count), column | {shape: tiles}) for tiles in options]
    times = dict(zip(options, microseconds(trials), strict=True))
    ranking = sorted(times, key=times.__getitem__)
    fastest = ", ".join(f"{tuple(tiles or ())} {times[tiles]:.0f}" for tiles in ranking[:4])
    cublas = f"; cuBLAS {times[None]:.0f}" if None in times else ""
    print(f"{shape.name} at {count}, in us: {fastest}{cublas}", flush=True)
    good_enough_us = times[ranking[0]] * (1 + MIN_GAIN)
    return next((tiles for tiles in settled if times.get(tiles, math.inf) < good_enough_us), ranking[0])


def narrow_or_wide(name: str, count: int, wide: Column) -> Column:
    """All layers change together: the shared memory of one wide kernel takes L1 from the narrow ones that follow."""
    narrow = {shape: candidates(shape, count)[0] for shape in wide}
    for shape in 2 * list(wide):
        narrow[shape] = best_tiles(name, count, shape, narrow)
    narrow_us, wide_us = microseconds([Trial(name, spans_of(count), column) for column in (narrow, wide)])
    print(f"at {count}: narrow {narrow_us:.0f} us, wide {wide_us:.0f}", flush=True)
    return narrow if narrow_us * (1 + MIN_GAIN) < wide_us else wide


def tune(name: str, counts: list[int]) -> dict[int, Column]:
    shapes = linear_shapes(name)
    cases = [(shape, count) for count in counts for shape in shapes if count <= NUM_ROWS or shape != shapes[-1]]
    distinct = {(shape, tiles): count for shape, count in cases for tiles in candidates(shape, count)}
    compile_in_parallel([Trial(name, spans_of(count), {shape: tiles}) for (shape, tiles), count in distinct.items()])

    columns = {count: {shape: choose_tiles(shape, count, 2) for shape in shapes} for count in TOKEN_COUNTS}
    # One token goes twice: there, each kernel's best depends the most on its neighbours.
    for shape, count in [case for case in cases if case[1] == 1] + cases:
        if count not in NARROW_COUNTS:
            settled = (None, *(column[shape] for fewer, column in columns.items() if fewer < count))
            columns[count][shape] = best_tiles(name, count, shape, columns[count], settled)
    return columns | {count: narrow_or_wide(name, count, columns[16]) for count in NARROW_COUNTS if count in counts}


def without_repeats(choices: dict[int, Tiles]) -> dict[int, Tiles]:
    following = [*list(choices.values())[1:], "nothing"]
    return {count: tiles for (count, tiles), after in zip(choices.items(), following, strict=True) if tiles != after}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="benchmark shapes, model folders or hub repositories")
    parser.add_argument("--counts", nargs="+", type=int, choices=TOKEN_COUNTS, default=TOKEN_COUNTS, help="of tokens")
    arguments, table = parser.parse_args(), json.loads(TABLE.read_text())
    for name in arguments.models:
        columns = tune(name, sorted(arguments.counts))
        for shape in columns[1]:
            table[shape.name] = without_repeats({count: column[shape] for count, column in columns.items()})
        lines = (f"  {json.dumps(shape)}: {json.dumps(choices)}" for shape, choices in sorted(table.items()))
        TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
