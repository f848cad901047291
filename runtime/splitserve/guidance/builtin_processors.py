"""The logit processors that need no package. Neither reads anything back from the device."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import torch

from splitserve.guidance.plugin import LogitProcessor, ProcessorContext

RULED_OUT = -1e30  # finite, so that a grammar which allows nothing else still gets its way


class _DisallowedParams(msgspec.Struct, forbid_unknown_fields=True):
    token_ids: frozenset[int]


class DisallowedTokens(LogitProcessor):
    def __init__(self, params: Mapping[str, Any], context: ProcessorContext) -> None:
        token_ids = msgspec.convert(params, _DisallowedParams).token_ids
        for token_id in token_ids:
            context.check_token_id("token_ids", token_id)
        if len(token_ids) == context.vocab_size:
            raise ValueError("token_ids: they leave no token to choose")
        self._token_ids = torch.tensor(list(token_ids), dtype=torch.int64)

    def __call__(self, logits: torch.Tensor, output_ids: Sequence[int]) -> None:
        if self._token_ids.device != logits.device:
            staged = self._token_ids.pin_memory() if logits.is_cuda else self._token_ids
            self._token_ids = staged.to(logits.device, non_blocking=logits.is_cuda)
        logits.index_fill_(0, self._token_ids, RULED_OUT)


class _BudgetParams(msgspec.Struct, forbid_unknown_fields=True):
    thinking_budget: Annotated[int, msgspec.Meta(ge=0)]
    start_token_id: int | None = None
    end_token_id: int | None = None


class ThinkingBudget(LogitProcessor):
    """Forces the end of the reasoning once the answer has spent the budget on it."""

    def __init__(self, params: Mapping[str, Any], context: ProcessorContext) -> None:
        checked = msgspec.convert(params, _BudgetParams)
        self._budget = checked.thinking_budget
        self._start_id = _marker_id("start_token_id", checked.start_token_id, "<think>", context)
        self._end_id = _marker_id("end_token_id", checked.end_token_id, "</think>", context)
        if self._start_id == self._end_id:
            raise ValueError("end_token_id: it is the same as start_token_id")
        markers = (token_id for token_id in reversed(context.prompt_ids) if token_id in (self._start_id, self._end_id))
        self._begins_thinking = next(markers, None) == self._start_id

    def __call__(self, logits: torch.Tensor, output_ids: Sequence[int]) -> None:
        first = len(output_ids) - self._budget  # where reasoning began, if its budget runs out now
        began_there = output_ids[first - 1] == self._start_id if first > 0 else first == 0 and self._begins_thinking
        if began_there and self._end_id not in output_ids[first:]:
            logits.fill_(RULED_OUT)
            logits[self._end_id].zero_()


def _marker_id(name: str, given: int | None, text: str, context: ProcessorContext) -> int:
    token_id = context.added_token_ids.get(text) if given is None else given
    if token_id is None:
        raise ValueError(f"{name}: it is needed, since the tokenizer has no token {text}")
    context.check_token_id(name, token_id)
    return token_id


BUILT_IN: dict[str, type[LogitProcessor]] = {
    "disallowed_tokens": DisallowedTokens,
    "thinking_budget": ThinkingBudget,
    # SGLang's names
    "DisallowedTokensLogitsProcessor": DisallowedTokens,
    "DeepSeekR1ThinkingBudgetLogitProcessor": ThinkingBudget,
    "Glm4MoeThinkingBudgetLogitProcessor": ThinkingBudget,
    "Qwen3ThinkingBudgetLogitProcessor": ThinkingBudget,
}
