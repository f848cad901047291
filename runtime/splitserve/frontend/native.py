"""SGLang's own request format, which `/generate` and the offline engine share."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.embeds import Embeds, split_embeds
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import per_prompt, read_fields
from splitserve.frontend.images.given import GivenImage, read_image_data
from splitserve.frontend.native_replies import Extras, NativeReplies
from splitserve.frontend.query import (
    UNSUPPORTED_EVERYWHERE,
    FieldNames,
    Query,
    Rid,
    check_batch_size,
    split_prompts,
    spread_rids,
)
from splitserve.frontend.sampling import UNSUPPORTED_SAMPLING, SamplingParams, TokenCount, TokenId
from splitserve.frontend.serving import Serving, read_serving
from splitserve.protocol.requests import Inspection

DEFAULT_MAX_NEW_TOKENS = 128
UNSUPPORTED_IN_GENERATE = {name: neutral for name, neutral in UNSUPPORTED_EVERYWHERE.items() if name != "image_data"}

Start = Annotated[int, Meta(ge=-1, le=2**31 - 1)]


class GenerateFields(msgspec.Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    input_embeds: Any = None
    image_data: Any = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    rid: Rid | list[Rid] | None = None
    stream: bool = False
    background: bool = False
    return_logprob: bool | list[bool | None] = False
    logprob_start_len: Start | list[Start | None] = -1
    top_logprobs_num: TokenCount | list[TokenCount | None] = 0
    token_ids_logprob: list[TokenId | list[TokenId] | None] = []
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | list[bool | None] = False
    return_prompt_token_ids: bool = False
    require_reasoning: bool = False


@dataclass(frozen=True)
class GenerateRequest:
    queries: list[Query]
    replies: NativeReplies
    is_streaming: bool
    outlives_client: bool


@dataclass(frozen=True)
class GivenParams:
    fields: SamplingParams
    names: frozenset[str]
    prefix: str


def read_request(values: Mapping[str, Any], max_answers: int | None = None) -> GenerateRequest:
    fields = read_fields(values, GenerateFields, UNSUPPORTED_IN_GENERATE)
    if fields.background and fields.stream:
        raise BadRequestError("background", "a stream ends when its client leaves; leave out one of the two")
    prompt_field, prompts, is_batch = _prompts(fields)
    check_batch_size(prompt_field, len(prompts), max_answers)
    if fields.input_embeds is not None:
        prompts = list(map(Embeds, prompts))
    all_params = _params(fields, len(prompts))
    num_answers = sum(params.fields.n for params in all_params)
    check_batch_size("sampling_params.n", num_answers, max_answers)
    all_extras = _extras(fields, len(prompts))
    rids, servings = spread_rids(fields.rid, len(prompts), is_batch), read_serving(values, len(prompts), num_answers)
    all_images = read_image_data(fields.image_data, len(prompts), is_batch=is_batch)
    queries = [
        _query(fields, f"{prompt_field}[{index}]" if is_batch else prompt_field, *parts)
        for index, parts in enumerate(zip(prompts, rids, all_params, servings, all_extras, all_images, strict=True))
    ]
    by_answer = [extras for extras, query in zip(all_extras, queries, strict=True) for _ in range(query.sampling.n)]
    replies = NativeReplies(by_answer, is_batch=is_batch or num_answers > 1)
    return GenerateRequest(queries, replies, fields.stream, fields.background)


def _prompts(fields: GenerateFields) -> tuple[str, Sequence[Any], bool]:
    """The field that holds them, the prompts, and whether they came as a batch."""
    if fields.input_embeds is not None:
        return "input_embeds", *split_embeds("input_embeds", fields.input_embeds)
    if fields.input_ids is not None:
        return "input_ids", *split_prompts("input_ids", fields.input_ids)
    if fields.text is not None:
        return "text", *split_prompts("text", fields.text)
    raise BadRequestError("text", "give one of text, input_ids and input_embeds")


def _params(fields: GenerateFields, num_prompts: int) -> list[GivenParams]:
    def read(values: dict[str, Any], prefix: str) -> GivenParams:
        # Null is the same as leaving a field out, but a null token limit fills the context.
        names = frozenset(name for name, value in values.items() if value is not None or name == "max_new_tokens")
        return GivenParams(read_fields(values, SamplingParams, UNSUPPORTED_SAMPLING, prefix), names, prefix)

    if isinstance(fields.sampling_params, dict):
        return [read(fields.sampling_params, "sampling_params.")] * num_prompts
    each: list[Any] = per_prompt("sampling_params", fields.sampling_params, num_prompts)
    return [read(values, f"sampling_params[{index}].") for index, values in enumerate(each)]


def _extras(fields: GenerateFields, num_prompts: int) -> list[Extras]:
    def spread(field: str) -> list[Any]:
        return per_prompt(field, getattr(fields, field), num_prompts)

    kinds = {isinstance(item, int) for item in fields.token_ids_logprob}
    if len(kinds) > 1:
        raise BadRequestError("token_ids_logprob", "must be a list of ids, or a list with one such list per prompt")
    is_shared = False not in kinds
    all_chosen_ids: list[Any] = [fields.token_ids_logprob] * num_prompts if is_shared else spread("token_ids_logprob")
    return [
        Extras(
            logprobs=bool(logprobs),
            prompt_start=start if logprobs and start != -1 else None,
            num_top=(num_top or 0) if logprobs else 0,
            chosen_ids=(chosen_ids or []) if logprobs else [],
            token_texts=bool(logprobs) and fields.return_text_in_logprobs,
            hidden_states=bool(hidden_states),
            prompt_ids=fields.return_prompt_token_ids,
        )
        for logprobs, start, num_top, chosen_ids, hidden_states in zip(
            spread("return_logprob"),
            spread("logprob_start_len"),
            spread("top_logprobs_num"),
            all_chosen_ids,
            spread("return_hidden_states"),
            strict=True,
        )
    ]


def _query(
    fields: GenerateFields,
    prompt_field: str,
    prompt: str | list[int] | Embeds,
    rid: str,
    params: GivenParams,
    serving: Serving,
    extras: Extras,
    images: tuple[GivenImage, ...],
) -> Query:
    if isinstance(prompt, Embeds) and (extras.prompt_start is not None or extras.prompt_ids):
        field = "return_prompt_token_ids" if extras.prompt_ids else "logprob_start_len"
        raise BadRequestError(field, "a prompt of embeddings has no tokens")
    return Query(
        rid=rid,
        batch_rid=fields.rid if isinstance(fields.rid, str) else None,
        prompt=prompt,
        images=images,
        sampling=params.fields,
        seed=params.fields.sampling_seed,
        max_new_tokens=params.fields.max_new_tokens,
        default_max_new_tokens=None if "max_new_tokens" in params.names else DEFAULT_MAX_NEW_TOKENS,
        is_streaming=fields.stream,
        names=FieldNames(
            prompt_field,
            params.prefix + "max_new_tokens",
            params.prefix,
            inspection="return_hidden_states" if extras.hidden_states else "return_logprob",
        ),
        given_fields=params.names,
        serving=serving,
        inspection=_inspection(extras),
        router_merges_prompt_records=not extras.hidden_states,
        refine=functools.partial(_refine, extras, fields.require_reasoning),
    )


def _refine(extras: Extras, is_reasoning: bool, query: Query, model: ServedModel, prompt_ids: list[int]) -> Query:
    if extras.token_texts:
        model.require_tokenizer("return_text_in_logprobs")
    if (extras.prompt_start or 0) > len(prompt_ids):
        raise BadRequestError(
            "logprob_start_len", f"{extras.prompt_start} lies beyond the prompt's {len(prompt_ids)} tokens"
        )
    if not is_reasoning:
        return query
    if (end_id := model.require_chat("require_reasoning").reasoning_end_id) is None:
        raise BadRequestError("require_reasoning", "no token is known to end this model's reasoning; leave it out")
    return dataclasses.replace(query, reasoning_end_id=end_id)


def _inspection(extras: Extras) -> Inspection | None:
    if not (extras.logprobs or extras.hidden_states):
        return None
    # The entry at the start is never scored. A token's hidden state is in the record of the position after it.
    start = 0 if extras.hidden_states else extras.prompt_start
    return Inspection(
        num_top=extras.num_top,
        chosen_ids=extras.chosen_ids,
        hidden_states=extras.hidden_states,
        prompt_position=None if start is None else start + 1,
    )
