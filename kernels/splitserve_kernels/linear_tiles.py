"""Which kernel, with which tiles, runs a linear layer. `benchmarks/tune_linear.py` measures the table offline."""

import functools
import json
import math
from importlib import resources
from typing import NamedTuple

import triton

from splitserve_kernels.matmul import MatmulTiles
from splitserve_kernels.matvec import MatvecTiles
from splitserve_kernels.narrow_matmul import NarrowTiles
from splitserve_kernels.tuning import by_count

Tiles = MatvecTiles | NarrowTiles | MatmulTiles | None  # None stands for cuBLAS
# The table tells them apart by their lengths.
TILES_BY_LENGTH = {len(kind._fields): kind for kind in (MatvecTiles, NarrowTiles, MatmulTiles)}

TUNED_ARCHITECTURE = 90


class LinearShape(NamedTuple):
    num_rows: int
    num_inputs: int
    gated: bool

    @property
    def name(self) -> str:
        return f"{self.num_rows}x{self.num_inputs}" + (" gated" if self.gated else "")


@functools.cache
def tuned_table() -> dict[LinearShape, dict[int, Tiles]]:
    """Per shape, the tiles for up to so many tokens, in ascending order."""
    table: dict[LinearShape, dict[int, Tiles]] = {}
    for name, choices in json.loads(resources.files(__package__).joinpath("linear_tiles.json").read_text()).items():
        num_rows, num_inputs = map(int, name.removesuffix(" gated").split("x"))
        table[LinearShape(num_rows, num_inputs, name.endswith(" gated"))] = {
            int(limit): tiles and TILES_BY_LENGTH[len(tiles)](*tiles) for limit, tiles in choices.items()
        }
    return table


@functools.cache
def token_count_limits() -> list[int]:
    """The token counts after which some layer changes its kernel. Running each of them compiles every kernel."""
    return sorted({limit for choices in tuned_table().values() for limit in choices})


def choose_tiles(shape: LinearShape, num_tokens: int, element_bytes: int) -> Tiles:
    if num_tokens == 1:
        return _nearest_matvec_tiles(shape)
    # Tensor-core tiles that suit one shape can lose to cuBLAS on a similar one, so they are never borrowed.
    choices = tuned_table().get(shape)
    if choices is None or element_bytes != 2 or not is_tuned_device():
        return None
    return by_count(choices, num_tokens)


@functools.cache
def _nearest_matvec_tiles(shape: LinearShape) -> Tiles:
    def distance(other: LinearShape) -> tuple[bool, float]:
        ratios = (other.num_rows / shape.num_rows, other.num_inputs / shape.num_inputs)
        return other.gated != shape.gated, sum(abs(math.log(ratio)) for ratio in ratios)

    return tuned_table()[min(tuned_table(), key=distance)][1]


@functools.cache
def is_tuned_device() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch == TUNED_ARCHITECTURE)
