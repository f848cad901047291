"""What a client asks for, whichever API it used, and how that becomes a request for an engine."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported
from splitserve.protocol.messages import GenerationRequest, ModelInfo, Sampling

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_RID_CHARS = 256
GREEDY_BELOW_TEMPERATURE = 1e-6

TokenId = Annotated[int, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
Rid = Annotated[str, Meta(min_length=1, max_length=MAX_RID_CHARS)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]

UNSUPPORTED_SAMPLING: Unsupported = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_new_tokens": (0,),
    "min_tokens": (0,),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "structural_tag": (),
    "stop_regex": (),
    "beam_width": (1,),
    "custom_params": ({},),
}

UNSUPPORTED_EVERYWHERE: Unsupported = {
    "input_embeds": (),
    "image_data": (),
    "video_data": (),
    "audio_data": (),
    "lora_path": (),
    "session_params": (),
    "session_id": (),
    "custom_logit_processor": (),
    "bootstrap_host": (),
    "bootstrap_port": (),
    "bootstrap_room": (),
    "data_parallel_rank": (),
    "routed_dp_rank": (),
    "disagg_prefill_dp_rank": (),
    "cache_salt": (),
    "extra_key": (),
    "require_reasoning": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_entropy": (False,),
    "return_prompt_token_ids": (False,),
}


class SamplingFields(msgspec.Struct, kw_only=True):
    """The fields that every API spells the same way."""

    temperature: Temperature = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]
    continue_final_message: bool
    template_variables: dict[str, Any]


@dataclass(frozen=True)
class FieldNames:
    """How the client's API spells the fields that an error may have to name."""

    prompt: str
    max_new_tokens: str
    sampling_prefix: str = ""


@dataclass(frozen=True, kw_only=True)
class Query:
    """One prompt, to be answered `sampling.n` times."""

    rid: str
    prompt: str | list[int] | Chat
    sampling: SamplingFields
    seed: int | None
    max_new_tokens: int | None
    default_max_new_tokens: int | None  # cut to what fits, where an explicit limit is refused; None fills the room
    stream_interval: int | None  # None when the client waits for the whole answer
    names: FieldNames
    needs_text: bool = False  # the reply has no place for token ids


@dataclass(frozen=True)
class Limits:
    """How many tokens a prompt and its answer may have together."""

    on_every_engine: int
    on_some_engine: int


def new_rid() -> str:
    return secrets.token_hex(16)


def split_prompts(field: str, value: str | Sequence[object]) -> tuple[list[Any], bool]:
    """The prompts in a field that holds one or several, and whether it held a batch."""
    if isinstance(value, str):
        return [value], False
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise BadRequestError(field, "must be one prompt or a list of prompts of one kind")
    return (list(value), True) if kinds & {str, list} else ([value], False)


def check_batch_size(field: str, num_answers: int, max_answers: int | None) -> None:
    if max_answers is not None and num_answers > max_answers:
        raise BadRequestError(field, f"asks for {num_answers} answers, and one request may have {max_answers}")


def build_requests(query: Query, prompt_ids: list[int], model: ModelInfo, limits: Limits) -> list[GenerationRequest]:
    """One request per sample. They share a seed and differ in their sample index."""
    fields, prefix = query.sampling, query.names.sampling_prefix
    if not prompt_ids:
        raise BadRequestError(query.names.prompt, "the prompt is empty")
    if fields.top_k == 0:
        raise BadRequestError(prefix + "top_k", "0 would leave no token; use -1 for no limit")
    _check_ids(query.names.prompt, prompt_ids, model)
    _check_ids(prefix + "stop_token_ids", fields.stop_token_ids, model)
    max_new_tokens = _fit_answer(query, len(prompt_ids), model, limits)
    stop_token_ids = [] if fields.ignore_eos else sorted({*fields.stop_token_ids, *model.eos_token_ids})
    seed = secrets.randbits(64) if query.seed is None else query.seed % 2**64
    return [
        GenerationRequest(
            prompt_ids=prompt_ids,
            sampling=_sampling(fields, seed, sample_index, model.vocab_size),
            max_new_tokens=max_new_tokens,
            stop_token_ids=stop_token_ids,
        )
        for sample_index in range(fields.n)
    ]


def _sampling(fields: SamplingFields, seed: int, sample_index: int, vocab_size: int) -> Sampling:
    if fields.temperature < GREEDY_BELOW_TEMPERATURE:
        return Sampling(seed=seed, sample_index=sample_index)
    return Sampling(
        temperature=fields.temperature,
        top_k=fields.top_k if 0 < fields.top_k < vocab_size else 0,
        top_p=fields.top_p,
        min_p=fields.min_p,
        seed=seed,
        sample_index=sample_index,
    )


def _check_ids(field: str, token_ids: list[int], model: ModelInfo) -> None:
    if (highest := max(token_ids, default=0)) >= model.vocab_size:
        shown = highest if highest < 2**64 else "beyond 2**64"
        raise BadRequestError(field, f"token id {shown} is outside the vocabulary of {model.vocab_size}")


def _fit_answer(query: Query, num_prompt_tokens: int, model: ModelInfo, limits: Limits) -> int:
    limit = limits.on_some_engine
    holder = "the model's context" if limit == model.context_length else "the KV pool"
    room = limit - num_prompt_tokens
    if room < 1:
        raise BadRequestError(
            query.names.prompt, f"{num_prompt_tokens} tokens leave no room for an answer: {holder} holds {limit}"
        )
    if query.max_new_tokens is None:
        # Stay within what every engine holds where possible, so that any of them can take the answer over.
        if limits.on_every_engine > num_prompt_tokens:
            room = limits.on_every_engine - num_prompt_tokens
        return min(room, query.default_max_new_tokens or room)
    if query.max_new_tokens > room:
        raise BadRequestError(
            query.names.max_new_tokens,
            f"{query.max_new_tokens} new tokens after a prompt of {num_prompt_tokens} do not fit: "
            f"{holder} holds {limit}, so ask for at most {room}",
        )
    return query.max_new_tokens
