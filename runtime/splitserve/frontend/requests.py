"""How a query becomes requests for an engine. What an engine would refuse is refused here, in the client's terms."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import Query
from splitserve.frontend.sampling import SamplingFields
from splitserve.frontend.shaping import shaping_of
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.records import MAX_CHOSEN_IDS, MAX_TOP_LOGPROBS
from splitserve.protocol.requests import GenerationRequest, Inspection, Picture, Sampling
from splitserve.scheduler.pictures import text_start

GREEDY_BELOW_TEMPERATURE = 1e-6
MAX_LOGPROBS = 2**23  # what bounds a reply's memory: each is over a hundred bytes until it is sent
HIDDEN_VALUES_PER_LOGPROB = 4


@dataclass(frozen=True)
class Limits:
    on_every_engine: int  # this and the next: how many tokens a prompt and its answer may have together
    on_some_engine: int
    may_truncate: bool = False
    default_logprobs: int = MAX_LOGPROBS  # what a prompt's answers are cut to, if it has no token limit of its own
    max_answers: int = 2**31  # of one call, which all enter a queue at once


def build_requests(
    query: Query,
    prompt_ids: list[int],
    prompt_embeds: bytes,
    model: ModelInfo,
    limits: Limits,
    pictures: Sequence[Picture] = (),
) -> list[GenerationRequest]:
    """One request per sample. They share a seed, and only the first asks for the prompt's records."""
    fields = query.sampling
    if not prompt_ids:
        raise BadRequestError(query.names.prompt, "the prompt is empty")
    if fields.top_k == 0:
        raise BadRequestError(query.field("top_k"), "0 would leave no token; use -1 for no limit")
    check_ids(query.names.prompt, prompt_ids, model)
    if fields.stop_token_ids or fields.logit_bias:
        check_ids(query.field("stop_token_ids"), fields.stop_token_ids, model)
        check_ids(query.field("logit_bias"), fields.logit_bias, model)
    inspection = query.inspection and _checked_inspection(query, query.inspection, len(prompt_ids), model)
    if inspection and inspection.prompt_position and inspection.prompt_position <= (start := text_start(pictures)):
        if inspection.hidden_states:
            raise BadRequestError("return_hidden_states", "this model has none for the positions of its images")
        raise BadRequestError(query.names.prompt_position, f"must be at least {start}, as the images come before that")
    max_new_tokens = _fit_answer(query, len(prompt_ids), model, limits)
    if inspection:
        max_new_tokens = _fit_records(query, inspection, len(prompt_ids), max_new_tokens, model, limits)
    if fields.min_new_tokens > max_new_tokens and not limits.may_truncate:
        raise BadRequestError(
            query.field("min_new_tokens"), f"{fields.min_new_tokens} is above the limit of {max_new_tokens} new tokens"
        )
    shaping = shaping_of(query, max_new_tokens)
    stop_token_ids = set() if fields.ignore_eos else {*fields.stop_token_ids}
    if not fields.ignore_eos or (shaping and shaping.grammar):  # a grammar that is complete allows nothing else
        stop_token_ids.update(model.eos_token_ids)
    seed = secrets.randbits(64) if query.seed is None else query.seed % 2**64
    first = GenerationRequest(
        prompt_ids=prompt_ids,
        sampling=_sampling(fields, seed, model.vocab_size),
        max_new_tokens=max_new_tokens,
        stop_token_ids=sorted(stop_token_ids),
        shaping=shaping,
        inspection=inspection,
        prompt_embeds=prompt_embeds,
        pictures=list(pictures),
        cache_salt=query.serving.cache_salt,
        priority=query.serving.priority,
        adapter=query.serving.adapter_digest,
    )
    inspection = inspection and replace(inspection, prompt_position=None)
    others = (replace(first.sampling, sample_index=index) for index in range(1, fields.n))
    return [first, *(replace(first, sampling=sampling, inspection=inspection) for sampling in others)]


def looks_ahead(query: Query) -> bool:
    """Whether a query wants no token, but does want what the model makes of its whole prompt."""
    inspection = query.inspection
    return query.max_new_tokens == 0 and bool(inspection and (inspection.chosen_ids or inspection.hidden_states))


def count_logprobs(samples: list[GenerationRequest], model: ModelInfo) -> int:
    """The most that the answers to one prompt can hold. Each repeats the prompt's."""
    first = samples[0]
    if first.inspection is None:
        return 0
    num_positions = _count_prompt_records(first.inspection, len(first.prompt_ids)) + first.max_new_tokens
    return len(samples) * num_positions * _logprobs_per_position(first.inspection, model)


def too_many_logprobs(query: Query, num_logprobs: int) -> BadRequestError:
    return BadRequestError(
        query.names.inspection,
        f"the reply could hold {num_logprobs} logprobs, counting {HIDDEN_VALUES_PER_LOGPROB} hidden values as one, "
        f"and the limit is {MAX_LOGPROBS}; ask for fewer positions, or less at each",
    )


def _sampling(fields: SamplingFields, seed: int, vocab_size: int) -> Sampling:
    if fields.temperature < GREEDY_BELOW_TEMPERATURE:
        return Sampling(seed=seed)
    return Sampling(
        temperature=fields.temperature,
        top_k=fields.top_k if 0 < fields.top_k < vocab_size else 0,
        top_p=fields.top_p,
        min_p=fields.min_p,
        seed=seed,
    )


def check_ids(field: str, token_ids: Iterable[int], model: ModelInfo) -> None:
    if (highest := max(token_ids, default=0)) >= model.vocab_size:
        shown = highest if highest < 2**64 else "beyond 2**64"
        raise BadRequestError(field, f"token id {shown} is outside the vocabulary of {model.vocab_size}")


def _checked_inspection(query: Query, inspection: Inspection, num_prompt_tokens: int, model: ModelInfo) -> Inspection:
    names, position = query.names, inspection.prompt_position
    if inspection.num_top > (max_top := min(MAX_TOP_LOGPROBS, model.vocab_size)):
        raise BadRequestError(names.num_top, f"may be at most {max_top}")
    if len(inspection.chosen_ids) > MAX_CHOSEN_IDS:
        raise BadRequestError(names.chosen_ids, f"has {len(inspection.chosen_ids)} ids, and may have {MAX_CHOSEN_IDS}")
    check_ids(names.chosen_ids, inspection.chosen_ids, model)
    if position is None or position < num_prompt_tokens:
        return inspection
    if position > num_prompt_tokens + 1:
        raise BadRequestError(names.prompt_position, f"lies beyond the prompt's {num_prompt_tokens} tokens")
    return replace(inspection, prompt_position=None)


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
        return room if query.default_max_new_tokens is None else min(room, query.default_max_new_tokens)
    if query.max_new_tokens > room and not limits.may_truncate:
        raise BadRequestError(
            query.names.max_new_tokens,
            f"{query.max_new_tokens} new tokens after a prompt of {num_prompt_tokens} do not fit: "
            f"{holder} holds {limit}, so ask for at most {room}",
        )
    # Only a token has a record, so looking ahead takes one, which the client never sees.
    return 1 if looks_ahead(query) else min(query.max_new_tokens, room)


def _fit_records(
    query: Query, inspection: Inspection, num_prompt_tokens: int, max_new_tokens: int, model: ModelInfo, limits: Limits
) -> int:
    per_position = query.sampling.n * _logprobs_per_position(inspection, model)
    num_prompt_records = _count_prompt_records(inspection, num_prompt_tokens)
    if query.max_new_tokens is None and query.default_max_new_tokens is None:
        max_new_tokens = min(max_new_tokens, max(limits.default_logprobs // per_position - num_prompt_records, 1))
    if (num_logprobs := (num_prompt_records + max_new_tokens) * per_position) > MAX_LOGPROBS:
        raise too_many_logprobs(query, num_logprobs)
    return max_new_tokens


def _count_prompt_records(inspection: Inspection, num_prompt_tokens: int) -> int:
    return num_prompt_tokens - (inspection.prompt_position or num_prompt_tokens)


def _logprobs_per_position(inspection: Inspection, model: ModelInfo) -> int:
    num_hidden = model.hidden_size // HIDDEN_VALUES_PER_LOGPROB if inspection.hidden_states else 0
    return 1 + inspection.num_top + len(inspection.chosen_ids) + num_hidden
