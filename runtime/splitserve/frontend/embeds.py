"""A prompt that comes as embeddings, in place of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from splitserve.frontend.errors import BadRequestError
from splitserve.scheduler.validation import MAX_EMBEDDING_VALUE

MAX_EMBEDS_BYTES = 64 * 2**20  # half of an engine's frame


@dataclass(frozen=True)
class Embeds:
    values: Any  # [token, channel], as the client gave them: nested lists, or an array

    def checked(self, field: str, hidden_size: int) -> npt.NDArray[np.float32]:
        wrong_shape = BadRequestError(field, f"must hold {hidden_size} numbers for each token")
        try:
            # Judged before numpy sees it, which would make room for any shape that the first items suggest.
            if any(len(row) != hidden_size or np.ndim(row[0]) for row in self.values):
                raise wrong_shape
            with np.errstate(over="ignore"):
                array = np.asarray(self.values, "<f4").reshape(len(self.values), hidden_size)
        except (TypeError, ValueError, OverflowError, LookupError):
            raise wrong_shape from None
        if array.nbytes > MAX_EMBEDS_BYTES:
            raise BadRequestError(field, f"takes {array.nbytes} bytes in float32, and the limit is {MAX_EMBEDS_BYTES}")
        if not (np.abs(array) <= MAX_EMBEDDING_VALUE).all():
            raise BadRequestError(field, f"each value must be a number within ±{MAX_EMBEDDING_VALUE:g}")
        return array


def split_embeds(field: str, value: Any) -> tuple[Sequence[Any], bool]:
    """The prompts in a field that holds one or several, and whether it held a batch."""
    try:
        is_batch = not isinstance(value[0][0], str) and hasattr(value[0][0], "__len__") and len(value[0][0]) > 0
    except (TypeError, LookupError):
        raise BadRequestError(field, "must be a list with a list of numbers for each token") from None
    return value if is_batch else [value], is_batch
