"""What a grammar library has to do, and which one `--grammar-backend` names. None is imported before it is used."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import numpy.typing as npt

from splitserve.guidance.vocabulary import Vocabulary
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.structures import Format

MAX_WHITESPACE = 32  # characters in a row within JSON: enough to indent, too few to fill an answer with

Mask = npt.NDArray[np.int32]


class Parser(Protocol):
    def accept(self, token_id: int) -> bool:
        """Never gets an end token."""

    def fill_mask(self, mask: Mask) -> None:
        """Overwrite it with the tokens that may come next. End tokens may if the text so far is a whole match."""


class Backend(Protocol):
    def compile(self, root: Format) -> str:
        """Raises `GuideError`. It may also crash or never return, so only the sandbox calls it."""

    def load(self, compiled: str) -> Callable[[], Parser]:
        """From what `compile` returned, in any process, to a quick way to begin an answer."""


def create_backend(options: GuidanceOptions, vocabulary: Vocabulary) -> Backend:
    if options.grammar_backend == "xgrammar":
        from splitserve.guidance.xgrammar_backend import XgrammarBackend

        return XgrammarBackend(options, vocabulary)
    from splitserve.guidance.llguidance_backend import LlguidanceBackend

    return LlguidanceBackend(options, vocabulary)
