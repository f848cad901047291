"""The seam for what steers a request's tokens from the host: a grammar and a logit processor.

Both are made off the scheduler's thread, while their request is parked. Both are functions of the output so far, so a
request that resumes anywhere finds them in the same state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from torch import Tensor

    from splitserve.scheduler.request import Request


class Matcher(Protocol):
    """One answer's way through a grammar. Whatever either method raises fails that request alone."""

    def accept(self, token_ids: Sequence[int]) -> None: ...

    def fill_mask(self, mask: npt.NDArray[np.int32]) -> None:
        """Clear bit `id % 32` of word `id // 32` for each id that may not come next. All bits start set."""


class CompiledGrammar(Protocol):
    def start(self) -> Matcher:
        """Called on the scheduler's thread each time that a request is seated, so it must be quick."""


class LogitProcessor(Protocol):
    def __call__(self, logits: "Tensor", output_ids: Sequence[int]) -> None:
        """Change `logits`, [token id] in float32 on the model's device, in place."""


@dataclass(frozen=True)
class Guide:
    grammar: CompiledGrammar | None = None
    processor: LogitProcessor | None = None


@dataclass(frozen=True)
class Refusal:
    message: str  # starts with the field that is at fault
    status_code: int = 400


@dataclass(frozen=True)
class Prepared:
    request: "Request"
    outcome: Guide | Refusal


class Guides(Protocol):
    """No call blocks. Each request that is not cancelled is answered once, within a deadline."""

    def prepare(self, request: "Request") -> None: ...

    def cancel(self, request: "Request") -> None: ...

    def poll(self) -> Sequence[Prepared]: ...
