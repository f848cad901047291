"""SGLang's requests for embeddings, classes and rankings, which the routes and the offline engine share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec import Meta

from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import BadRequestError, RequestError, UnavailableError
from splitserve.frontend.fields import Unsupported, read_fields
from splitserve.frontend.query import (
    FieldNames,
    PoolingTask,
    Purpose,
    Query,
    Rid,
    check_batch_size,
    split_prompts,
    spread_rids,
)
from splitserve.frontend.sampling import SamplingFields, TokenId
from splitserve.frontend.score import MAX_REPEATED_QUERY
from splitserve.frontend.score import UNSUPPORTED as UNSUPPORTED_IN_SCORES
from splitserve.frontend.serving import read_serving
from splitserve.protocol.info import PoolingInfo

Json = dict[str, Any]
Vector = npt.NDArray[np.float32]
Dimensions = Annotated[int, Meta(ge=1)]

UNSUPPORTED: Unsupported = {
    **UNSUPPORTED_IN_SCORES,
    **dict.fromkeys(("image_data", "input_embeds", "instruct", "bootstrap_port", "disagg_prefill_dp_rank"), ()),
}


class EncodeFields(msgspec.Struct, kw_only=True):
    text: str | list[str | Annotated[list[str], Meta(min_length=2, max_length=2)]] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    dimensions: Dimensions | None = None


class RerankFields(msgspec.Struct, kw_only=True):
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True


class RidField(msgspec.Struct):
    rid: Rid | list[Rid] | None = None


@dataclass(frozen=True)
class EncodeRequest:
    queries: list[Query]
    is_batch: bool

    def whole(self, call: Call) -> Json | list[Json]:
        replies = [
            {"embedding": vector.tolist(), "meta_info": _meta_info(answer)}
            for answer, vector in zip(call.answers, vectors_of(call), strict=True)
        ]
        return replies if self.is_batch else replies[0]


@dataclass(frozen=True)
class RerankRequest:
    queries: list[Query]
    fields: RerankFields

    def whole(self, call: Call) -> list[Json]:
        scores = np.concatenate(vectors_of(call))
        return [
            {
                "score": float(scores[index]),
                **({"document": self.fields.documents[index]} if self.fields.return_documents else {}),
                "index": index,
                "meta_info": _meta_info(call.answers[index]),
            }
            for index in np.argsort(-scores, kind="stable")[: self.fields.top_n].tolist()
        ]


def read_encode_request(values: Mapping[str, Any], purpose: Purpose, max_prompts: int | None = None) -> EncodeRequest:
    fields = read_fields(values, EncodeFields, UNSUPPORTED)
    field, given = ("text", fields.text) if fields.input_ids is None else ("input_ids", fields.input_ids)
    if given is None:
        raise BadRequestError("text", "give one of text and input_ids")
    prompts, is_batch = split_prompts(field, given)
    check_batch_size(field, len(prompts), max_prompts)
    pairs = [each if field == "text" and each and isinstance(each, list) else (None, each) for each in prompts]
    if purpose == "rerank" and pairs[0][0] is None:
        raise BadRequestError(field, "must be a list of [query, document] pairs")
    inputs = [(prompt, PoolingTask(purpose, first_text, fields.dimensions)) for first_text, prompt in pairs]
    return EncodeRequest(pooling_queries(values, field, inputs, is_batch=is_batch), is_batch)


def read_rerank_request(values: Mapping[str, Any], max_documents: int) -> RerankRequest:
    fields = read_fields(values, RerankFields, UNSUPPORTED)
    check_batch_size("documents", len(fields.documents), max_documents)
    if (len(fields.documents) - 1) * len(fields.query) > MAX_REPEATED_QUERY:
        raise BadRequestError("documents", f"together they repeat more than {MAX_REPEATED_QUERY} characters of query")
    inputs = [(document, PoolingTask("rerank", fields.query)) for document in fields.documents]
    return RerankRequest(pooling_queries(values, "documents", inputs, is_batch=True), fields)


def pooling_queries(
    values: Mapping[str, Any], field: str, inputs: Sequence[tuple[str | list[int], PoolingTask]], *, is_batch: bool
) -> list[Query]:
    """`inputs` are from that field of the body `values`."""
    rid, sampling = read_fields(values, RidField).rid, SamplingFields()
    rids, servings = spread_rids(rid, len(inputs), is_batch), read_serving(values, len(inputs), len(inputs))
    return [
        Query(
            rid=rids[index],
            batch_rid=rid if isinstance(rid, str) else None,
            prompt=prompt,
            sampling=sampling,
            seed=0,
            max_new_tokens=0,
            default_max_new_tokens=None,
            is_streaming=False,
            names=FieldNames(f"{field}[{index}]" if is_batch else field, field),
            serving=servings[index],
            pooling=task,
        )
        for index, (prompt, task) in enumerate(inputs)
    ]


def vectors_of(call: Call) -> list[Vector]:
    """One for each answer, as its task wants it."""
    if not all(answer.generation.vector for answer in call.answers):
        raise UnavailableError("the request was aborted before every input had its result")
    if len({answer.generation.model.model_fingerprint for answer in call.answers}) > 1:
        raise UnavailableError("the weights changed between two inputs, whose results cannot be compared; try again")
    return [_vector_of(answer, info_of(call)) for answer in call.answers]


def info_of(call: Call) -> PoolingInfo:
    assert call.model.info.pooling is not None
    return call.model.info.pooling


def sigmoid(logits: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -logits))


def _vector_of(answer: Answer, info: PoolingInfo) -> Vector:
    task, vector = answer.query.pooling, np.frombuffer(answer.generation.vector, "<f4")
    assert task is not None
    if not np.isfinite(vector).all():
        raise RequestError(500, "the model's result is not finite; if it runs in float16, try another --dtype")
    if task.purpose == "rerank" and info.ranks_by_sigmoid:
        return sigmoid(vector)
    if (task.dimensions or info.size) < info.size:
        vector = vector[: task.dimensions]
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if info.is_unit else vector
    return vector


def _meta_info(answer: Answer) -> Json:
    return {
        "id": answer.rid,
        "finish_reason": {"type": "length", "length": 0},
        "prompt_tokens": answer.num_prompt_tokens,
        "cached_tokens": answer.num_cached_tokens,
        "weight_version": answer.generation.weight_version,
        "e2e_latency": answer.read_at - answer.arrived_at,
    }
