"""A trainer's process group, and the tensors that it broadcasts."""

import math
from typing import Literal

from splitserve.protocol.values import Value

DEFAULT_GROUP = "weight_update_group"
DEFAULT_TIMEOUT_S = 300.0

FloatType = Literal["float16", "bfloat16", "float32", "float64"]
ITEM_BYTES: dict[FloatType, int] = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Membership(Value, frozen=True, kw_only=True):
    group_name: str
    host: str  # of rank 0, which is the trainer
    port: int
    rank: int
    world_size: int
    backend: Literal["nccl", "gloo"]
    patience_s: float  # for all ranks to join


class Announced(Value, frozen=True):
    """A tensor that the trainer is about to broadcast."""

    name: str
    dtype: FloatType
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]
