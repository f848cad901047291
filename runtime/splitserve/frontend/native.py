"""SGLang's own request and reply format, which `/generate` and the offline engine share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported, read_fields
from splitserve.frontend.query import (
    UNSUPPORTED_EVERYWHERE,
    UNSUPPORTED_SAMPLING,
    FieldNames,
    Query,
    Rid,
    SamplingFields,
    TokenCount,
    TokenId,
    check_batch_size,
    new_rid,
    split_prompts,
)
from splitserve.protocol.messages import Finish

Item = TypeVar("Item")

DEFAULT_MAX_NEW_TOKENS = 128

UNSUPPORTED: Unsupported = {
    **UNSUPPORTED_EVERYWHERE,
    "return_logprob": (False,),
    "top_logprobs_num": (0,),
    "token_ids_logprob": (),
    "background": (False,),
    "log_metrics": (True,),
}


class SamplingParams(SamplingFields, forbid_unknown_fields=True):
    max_new_tokens: TokenCount | None = None
    sampling_seed: int | None = None
    stream_interval: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 1
    spaces_between_special_tokens: bool = True  # has no effect on a tokenizer.json, in transformers either


class GenerateFields(msgspec.Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    rid: Rid | list[Rid] | None = None
    stream: bool = False


@dataclass(frozen=True)
class GenerateRequest:
    queries: list[Query]
    is_streaming: bool
    is_batch: bool  # several answers, or a list of one prompt

    def whole_reply(self, call: Call) -> dict[str, Any] | list[dict[str, Any]]:
        replies = [_reply(answer) for answer in call.answers]
        return replies if self.is_batch else replies[0]

    def event(self, answer: Answer) -> dict[str, Any]:
        return _reply(answer) | {"index": answer.index} if self.is_batch else _reply(answer)


def read_request(values: Mapping[str, Any], max_answers: int | None = None) -> GenerateRequest:
    fields = read_fields(values, GenerateFields, UNSUPPORTED)
    prompt_field, value = ("text", fields.text) if fields.input_ids is None else ("input_ids", fields.input_ids)
    if value is None:
        raise BadRequestError("text", "give either text or input_ids")
    prompts, is_batch = split_prompts(prompt_field, value)
    check_batch_size(prompt_field, len(prompts), max_answers)
    rids = _rids(fields.rid, len(prompts), is_batch)
    if isinstance(fields.sampling_params, list):
        _one_per_prompt("sampling_params", fields.sampling_params, len(prompts))
    queries = [
        _query(fields, index, rids[index], prompt, f"{prompt_field}[{index}]" if is_batch else prompt_field)
        for index, prompt in enumerate(prompts)
    ]
    num_answers = sum(query.sampling.n for query in queries)
    check_batch_size("sampling_params.n", num_answers, max_answers)
    return GenerateRequest(queries, fields.stream, is_batch or num_answers > 1)


def _query(fields: GenerateFields, index: int, rid: str, prompt: str | list[int], prompt_field: str) -> Query:
    if isinstance(fields.sampling_params, list):
        values, prefix = fields.sampling_params[index], f"sampling_params[{index}]."
    else:
        values, prefix = fields.sampling_params, "sampling_params."
    params = read_fields(values, SamplingParams, UNSUPPORTED_SAMPLING, prefix)
    return Query(
        rid=rid,
        prompt=prompt,
        sampling=params,
        seed=params.sampling_seed,
        max_new_tokens=params.max_new_tokens,
        default_max_new_tokens=None if "max_new_tokens" in values else DEFAULT_MAX_NEW_TOKENS,  # null fills the context
        stream_interval=params.stream_interval if fields.stream else None,
        names=FieldNames(prompt_field, prefix + "max_new_tokens", prefix),
    )


def _rids(rid: str | list[str] | None, num_prompts: int, is_batch: bool) -> list[str]:
    if rid is None:
        return [new_rid() for _ in range(num_prompts)]
    if isinstance(rid, list):
        return _one_per_prompt("rid", rid, num_prompts)
    return [f"{rid}_{index}" for index in range(num_prompts)] if is_batch else [rid]


def _one_per_prompt(field: str, items: list[Item], num_prompts: int) -> list[Item]:
    if len(items) != num_prompts:
        raise BadRequestError(field, f"has {len(items)} entries for {num_prompts} prompts")
    return items


def _reply(answer: Answer) -> dict[str, Any]:
    generation, finish = answer.generation, answer.finish
    meta_info: dict[str, Any] = {
        "id": answer.rid,
        "finish_reason": finish and _finish_reason(answer, finish),
        "prompt_tokens": answer.num_prompt_tokens,
        "completion_tokens": answer.num_tokens,
        "cached_tokens": answer.num_cached_tokens,
        "cached_tokens_details": msgspec.structs.asdict(generation.cached_tokens),
        "dp_rank": generation.dp_rank,
        "num_retractions": finish.num_preemptions if finish else 0,
    }
    if finish is not None:
        meta_info["e2e_latency"] = answer.read_at - answer.arrived_at
    text = {"text": answer.text} if answer.has_text else {}
    return {**text, "output_ids": answer.output_ids, "meta_info": meta_info}


def _finish_reason(answer: Answer, finish: Finish) -> dict[str, Any]:
    if finish.reason == "length":
        return {"type": "length", "length": answer.num_tokens}
    if finish.reason == "stop":
        return {"type": "stop", "matched": answer.matched_stop}
    return {"type": "abort", "message": finish.message, "status_code": finish.status_code, "err_type": None}
