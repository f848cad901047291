"""Logprobs in the two shapes that OpenAI has for them."""

from collections.abc import Iterator, Sequence

import numpy as np

from splitserve.api.dialects import Json
from splitserve.frontend.answer import Answer, Records
from splitserve.frontend.detokenizer import Detokenizer

LOWEST_LOGPROB = -9999.0  # OpenAI's own stand-in, since JSON has no infinity

Scores = tuple[float, list[tuple[int, float]]]  # a token's logprob, and the likeliest ids with theirs


def chat_logprobs(answer: Answer, start: int) -> Json:
    """Of the tokens from `start` on. A token that the text leaves out has no bytes, so that all bytes join to it."""
    tokenizer, fields = answer.model.tokenizer, answer.query.sampling
    if tokenizer is None:  # it was aborted before a model was chosen
        return {"content": [], "refusal": None}
    hidden_ids = tokenizer.special_ids - answer.query.kept_token_ids if fields.skip_special_tokens else frozenset()

    def describe(token_id: int, logprob: float) -> Json:
        shown = [] if token_id in hidden_ids else list(tokenizer.token_bytes(token_id))
        return {"token": tokenizer.token_label(token_id), "logprob": logprob, "bytes": shown}

    token_ids, records = _tokens_from(answer, start)
    content = [
        describe(token_id, logprob) | {"top_logprobs": [describe(*rival) for rival in top]}
        for token_id, (logprob, top) in zip(token_ids, _scores(records), strict=True)
    ]
    if content and isinstance(answer.matched_stop, int) and not fields.no_stop_trim:
        content[-1]["bytes"] = []
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Follows one answer, to know where in its text each token starts."""

    def __init__(self, answer: Answer, echoed: str | None) -> None:
        self._answer = answer
        self._echoed = echoed
        self._tokenizer = answer.model.require_tokenizer("logprobs")
        self._detokenizer = Detokenizer(
            self._tokenizer.backend, answer.prompt_ids, skip_special_tokens=answer.query.sampling.skip_special_tokens
        )
        self._num_tokens = 0
        self._num_chars = len(echoed or "")

    def read(self) -> Json:
        """Of the tokens that are new since the last time."""
        token_ids, records = _tokens_from(self._answer, self._num_tokens)
        self._num_tokens += len(token_ids)
        scores: list[Scores | None] = [*_scores(records)]
        offsets = []
        for token_id in token_ids:
            offsets.append(self._num_chars)
            self._num_chars += len(self._detokenizer.step(token_id))
        if self._echoed is not None:
            prompt_ids, prompt_scores = self._answer.prompt_ids, [*_scores(self._answer.prompt_records)]
            token_ids = prompt_ids + token_ids
            scores = [*[None] * (len(prompt_ids) - len(prompt_scores)), *prompt_scores, *scores]
            offsets = [*self._offsets_in(self._echoed, prompt_ids), *offsets]
            self._echoed = None
        label = self._tokenizer.token_label
        return {
            "tokens": list(map(label, token_ids)),
            "token_logprobs": [each and each[0] for each in scores],
            "top_logprobs": [each and self._by_label(each[1]) for each in scores],
            "text_offset": offsets,
        }

    def _by_label(self, top: Sequence[tuple[int, float]]) -> dict[str, float]:
        result: dict[str, float] = {}
        for token_id, logprob in top:
            result.setdefault(self._tokenizer.token_label(token_id), logprob)
        return result

    def _offsets_in(self, text: str, token_ids: Sequence[int]) -> Iterator[int]:
        detokenizer, offset = Detokenizer(self._tokenizer.backend, [], skip_special_tokens=False), 0
        for token_id in token_ids:
            yield offset
            piece = detokenizer.step(token_id)
            if offset == 0 and not text.startswith(piece):  # a space that the tokenizer put in front
                piece = piece.removeprefix(" ")
            if token_id not in self._tokenizer.special_ids or text.startswith(piece, offset):
                offset = min(offset + len(piece), len(text))


def _tokens_from(answer: Answer, start: int) -> tuple[list[int], Records]:
    if start == answer.num_old_tokens:
        return answer.new_ids, answer.new_records[: answer.num_tokens - start]
    return answer.output_ids[start:], answer.records[start : answer.num_tokens]


def _scores(records: Records) -> Iterator[Scores]:
    logprobs, top_logprobs = (np.fmax(records[name], LOWEST_LOGPROB).tolist() for name in ("logprob", "top_logprobs"))
    for logprob, ids, values in zip(logprobs, records["top_ids"].tolist(), top_logprobs, strict=True):
        yield logprob, list(zip(ids, values, strict=True))
