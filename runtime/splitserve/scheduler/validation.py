"""An engine's own check of each request: a bad one that reached the device would take its whole batch down."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from splitserve.cache.groups import CrossAttention
from splitserve.protocol.info import ModelInfo, VisionInfo
from splitserve.protocol.messages import Submit
from splitserve.protocol.records import MAX_CHOSEN_IDS, MAX_RECORDS_BYTES, MAX_TOP_LOGPROBS, record_type
from splitserve.protocol.requests import GenerationRequest, Inspection, Sampling, Shaping
from splitserve.scheduler.pictures import find_flaw, text_start
from splitserve.scheduler.request import Request
from splitserve.scheduler.step import Capacity

MAX_LOGIT_BIAS = 1e9
MAX_EMBEDDING_VALUE = 1e4  # well within float16


class InvalidRequestError(ValueError):
    """The message starts with the field that is at fault."""


@dataclass(frozen=True)
class RequestLimits:
    vocab_size: int
    hidden_size: int
    context_length: int
    max_total_tokens: int
    has_encoder: bool = False
    pools: bool = False
    vision: VisionInfo | None = None

    @classmethod
    def of(cls, model: ModelInfo, capacity: Capacity, pool_tokens: int) -> Self:
        sizes = model.vocab_size, model.hidden_size, capacity.context_length, pool_tokens
        has_encoder = any(isinstance(group.kind, CrossAttention) for group in capacity.groups)
        return cls(*sizes, has_encoder, capacity.pools, capacity.vision)


def checked_request(frontend: bytes, submit: Submit, limits: RequestLimits) -> Request:
    inputs = submit.request
    _require(submit.report_interval >= 1, "report_interval", submit.report_interval, "at least 1")
    if submit.handoff is not None and submit.handoff.is_move:
        _require(submit.handoff.side == "receive", "is_move", True, "possible for a sender")
    if limits.pools or inputs.pooled:
        _check_pooled(submit, limits)
    else:
        _check_lengths(inputs, limits)
    _check_sampling(inputs.sampling)
    _check_ids("stop_token_ids", inputs.stop_token_ids, limits.vocab_size)
    if inputs.shaping is not None:
        _check_shaping(inputs.shaping, limits.vocab_size)
    if inputs.prompt_embeds:
        _check_embeds(inputs, limits.hidden_size)
    if inputs.pictures and (flaw := find_flaw(inputs.pictures, len(inputs.prompt_ids), limits.vision)):
        raise InvalidRequestError(f"pictures: {flaw}")
    record_bytes = _checked_record_bytes(inputs.inspection, submit, limits) if inputs.inspection else 0
    # Prompts are long, so their ids are looked at one by one only when the packed form shows that one is wrong.
    try:
        request = Request(frontend, submit, record_bytes)
    except OverflowError:
        request = None
    if request is None or np.asarray(request.token_ids).max() >= limits.vocab_size:
        _check_ids("prompt_ids", inputs.prompt_ids, limits.vocab_size)
        _check_ids("output_ids", inputs.output_ids, limits.vocab_size)
    assert request is not None
    if limits.has_encoder:
        _check_for_encoder(inputs)
        request.namespace += hashlib.sha256(request.token_ids[: request.num_prompt_tokens]).digest()
    return request


def check_later_output(request: Request, output_ids: list[int], limits: RequestLimits) -> None:
    """Of tokens that another engine has produced since `request` came."""
    _check_ids("output_ids", output_ids, limits.vocab_size)
    if output_ids and len(output_ids) >= request.num_missing_tokens:
        raise InvalidRequestError(f"output_ids: {len(output_ids)} more tokens leave nothing to do")


def _check_lengths(inputs: GenerationRequest, limits: RequestLimits) -> None:
    num_prompt_tokens, max_new_tokens = len(inputs.prompt_ids), inputs.max_new_tokens
    if not num_prompt_tokens:
        raise InvalidRequestError("prompt_ids: the prompt is empty")
    _require(max_new_tokens >= 0, "max_new_tokens", max_new_tokens, "at least 0")
    if inputs.output_ids and len(inputs.output_ids) >= max_new_tokens:
        raise InvalidRequestError(
            f"output_ids: {len(inputs.output_ids)} tokens leave nothing to do, as max_new_tokens is {max_new_tokens}"
        )
    for name, limit in (("context length", limits.context_length), ("KV pool", limits.max_total_tokens)):
        # The device appends a sample to the prompt even when none is wanted.
        if num_prompt_tokens >= limit:
            raise InvalidRequestError(
                f"prompt_ids: {num_prompt_tokens} tokens leave no room in the {name} of {limit}; shorten the prompt"
            )
        if num_prompt_tokens + max_new_tokens > limit:
            raise InvalidRequestError(
                f"max_new_tokens: {max_new_tokens} after a prompt of {num_prompt_tokens} tokens exceeds the {name} "
                f"of {limit}; ask for at most {limit - num_prompt_tokens}"
            )


def _check_for_encoder(inputs: GenerationRequest) -> None:
    if inputs.prompt_embeds:
        raise InvalidRequestError("input_embeds: this model's prompt goes to an encoder, which takes only tokens")
    if inputs.inspection and inputs.inspection.prompt_position is not None:
        raise InvalidRequestError("prompt_position: this model's prompt goes to an encoder, and so has no logprobs")


def _check_pooled(submit: Submit, limits: RequestLimits) -> None:
    inputs = submit.request
    if not (limits.pools and inputs.pooled):
        raise InvalidRequestError(f"pooled: this engine's model {'cannot' if limits.pools else 'can only'} generate")
    generates = inputs.max_new_tokens or inputs.output_ids or inputs.shaping or inputs.inspection
    if generates or inputs.prompt_embeds or submit.handoff:
        raise InvalidRequestError("pooled: such a request has only token ids, and neither an answer nor a handoff")
    num_tokens, limit = len(inputs.prompt_ids), min(limits.context_length, limits.max_total_tokens)
    _require(0 < num_tokens <= limit, "prompt_ids", num_tokens, f"a length in [1, {limit}]")
    num_second = inputs.pooled.num_second_tokens
    _require(0 <= num_second <= num_tokens, "num_second_tokens", num_second, f"in [0, {num_tokens}]")


def _check_sampling(sampling: Sampling) -> None:
    _require(0 <= sampling.temperature < math.inf, "temperature", sampling.temperature, "finite and at least 0")
    _require(sampling.top_k >= 0, "top_k", sampling.top_k, "at least 0")
    _require(0 < sampling.top_p <= 1, "top_p", sampling.top_p, "in (0, 1]")
    _require(0 <= sampling.min_p <= 1, "min_p", sampling.min_p, "in [0, 1]")
    _require(0 <= sampling.seed < 2**64, "seed", sampling.seed, "in [0, 2**64)")
    _require(0 <= sampling.sample_index < 2**31, "sample_index", sampling.sample_index, "in [0, 2**31)")


def _check_shaping(shaping: Shaping, vocab_size: int) -> None:
    _require(0 < shaping.repetition_penalty <= 2, "repetition_penalty", shaping.repetition_penalty, "in (0, 2]")
    _require(abs(shaping.frequency_penalty) <= 2, "frequency_penalty", shaping.frequency_penalty, "in [-2, 2]")
    _require(abs(shaping.presence_penalty) <= 2, "presence_penalty", shaping.presence_penalty, "in [-2, 2]")
    _require(shaping.min_new_tokens >= 0, "min_new_tokens", shaping.min_new_tokens, "at least 0")
    _check_ids("logit_bias", shaping.logit_bias, vocab_size)
    for bias in shaping.logit_bias.values():
        _require(abs(bias) <= MAX_LOGIT_BIAS, "logit_bias", bias, f"within ±{MAX_LOGIT_BIAS:g}")


def _check_embeds(inputs: GenerationRequest, hidden_size: int) -> None:
    if inputs.pictures:
        raise InvalidRequestError("input_embeds: a prompt of embeddings has no place for an image")
    if len(inputs.prompt_embeds) != 4 * hidden_size * len(inputs.prompt_ids):
        raise InvalidRequestError(
            f"input_embeds: each of the {len(inputs.prompt_ids)} tokens needs {hidden_size} values"
        )
    largest = float(np.abs(np.frombuffer(inputs.prompt_embeds, "<f4")).max())
    _require(largest <= MAX_EMBEDDING_VALUE, "input_embeds", largest, f"within ±{MAX_EMBEDDING_VALUE:g}")


def _checked_record_bytes(inspection: Inspection, submit: Submit, limits: RequestLimits) -> int:
    num_records, num_prompt_tokens = submit.request.max_new_tokens, len(submit.request.prompt_ids)
    max_top, num_chosen = min(MAX_TOP_LOGPROBS, limits.vocab_size), len(inspection.chosen_ids)
    _require(0 <= inspection.num_top <= max_top, "num_top", inspection.num_top, f"in [0, {max_top}]")
    _require(num_chosen <= MAX_CHOSEN_IDS, "chosen_ids", num_chosen, f"at most {MAX_CHOSEN_IDS} ids")
    _check_ids("chosen_ids", inspection.chosen_ids, limits.vocab_size)
    if (position := inspection.prompt_position) is not None:
        first = text_start(submit.request.pictures) + 1
        _require(
            first <= position < num_prompt_tokens, "prompt_position", position, f"in [{first}, {num_prompt_tokens})"
        )
        if submit.handoff is not None and submit.handoff.side == "receive":
            raise InvalidRequestError("prompt_position: the prompt's records come from the sender of a handoff")
        num_records += num_prompt_tokens - position
    record_bytes = record_type(inspection, limits.hidden_size).itemsize
    num_bytes = num_records * record_bytes
    _require(num_bytes <= MAX_RECORDS_BYTES, "inspection", num_bytes, f"at most {MAX_RECORDS_BYTES} bytes of records")
    return record_bytes


def _check_ids(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"{field}: {token_id} is outside the vocabulary of {vocab_size} tokens")


def _require(holds: bool, field: str, value: float, expected: str) -> None:
    if not holds:
        raise InvalidRequestError(f"{field}: {value} is not {expected}")
