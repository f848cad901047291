"""An answer that a grammar or a logit processor steers. These need each token on the host before the next draw."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from splitserve.runner.staging import PendingTokens
from splitserve.scheduler.guides import Guide, Matcher


class GuidedAnswer:
    def __init__(self, guide: Guide, output_ids: Sequence[int]) -> None:
        self._guide = guide
        self._output_ids = list(output_ids)
        self._matcher: Matcher | None = None
        self._num_matched_tokens = 0
        self._failure: str | None = None
        self._last_draw: tuple[PendingTokens, int] | None = None

    def expect(self, tokens: PendingTokens, entry: int) -> None:
        self._last_draw = tokens, entry

    def steer(self, logits: torch.Tensor, mask: npt.NDArray[np.int32]) -> str | None:
        """Waits for the last draw, then changes `logits` and fills `mask`. Returns the cause if that fails."""
        self._failure = self._failure or self._try_to_steer(logits, mask)
        return self._failure

    def _try_to_steer(self, logits: torch.Tensor, mask: npt.NDArray[np.int32]) -> str | None:
        if self._last_draw is not None:
            tokens, entry = self._last_draw
            self._output_ids.append(int(tokens.by_entry()[entry]))
        # Plug-ins and grammar engines raise anything, and one request's failure must not end the others.
        try:
            if self._guide.processor is not None:
                self._guide.processor(logits, self._output_ids)
        except Exception as error:
            return f"custom_logit_processor: it failed with {error!r:.500}"
        try:
            if self._guide.grammar is not None:
                self._matcher = self._matcher or self._guide.grammar.start()
                self._matcher.accept(self._output_ids[self._num_matched_tokens :])
                self._num_matched_tokens = len(self._output_ids)
                self._matcher.fill_mask(mask)
        except Exception as error:
            return f"grammar: the answer cannot go on after {len(self._output_ids)} tokens: {error!s:.500}"
        return None
