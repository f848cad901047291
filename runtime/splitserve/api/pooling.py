"""The routes of models that embed, classify or rerank."""

import base64
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from splitserve.api.body import MAX_ANSWERS, read_json_object
from splitserve.api.replies import CallResponse
from splitserve.frontend.call import Call
from splitserve.frontend.fields import read_fields
from splitserve.frontend.pooling import (
    UNSUPPORTED,
    Dimensions,
    Json,
    Vector,
    info_of,
    pooling_queries,
    read_encode_request,
    read_rerank_request,
    sigmoid,
    vectors_of,
)
from splitserve.frontend.query import PoolingTask, Query, check_batch_size, split_prompts
from splitserve.frontend.sampling import TokenId
from splitserve.frontend.service import Frontend
from splitserve.protocol.info import PoolingInfo


class TextInput(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    image: None = None


class InputFields(msgspec.Struct, kw_only=True):
    input: str | list[str | TokenId | list[TokenId] | TextInput]

    def queries(self, body: Json, task: PoolingTask) -> list[Query]:
        given = self.input
        if isinstance(given, list):
            given = [item.text if isinstance(item, TextInput) else item for item in given]
        prompts, is_batch = split_prompts("input", given)
        check_batch_size("input", len(prompts), MAX_ANSWERS)
        return pooling_queries(body, "input", [(prompt, task) for prompt in prompts], is_batch=is_batch)


class EmbeddingFields(InputFields, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


@dataclass(frozen=True)
class EmbeddingFormat:
    is_base64: bool

    def whole(self, call: Call) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(vectors_of(call))
        ]
        return _listing(call, data)

    def _written(self, vector: Vector) -> object:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if self.is_base64 else vector.tolist()


class ClassFormat:
    def whole(self, call: Call) -> Json:
        vectors, info = vectors_of(call), info_of(call)
        data = [
            {
                "index": index,
                "label": info.labels[logits.argmax()],
                "probs": _probabilities(logits, info).tolist(),
                "num_classes": info.size,
            }
            for index, logits in enumerate(vectors)
        ]
        query = call.answers[0].query
        return {"id": query.batch_rid or query.rid, "created": call.created, **_listing(call, data)}


def pooling_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/encode", methods=["POST", "PUT"])
    async def encode(request: Request) -> Response:
        parsed = read_encode_request(await read_json_object(request), "encode", MAX_ANSWERS)
        return CallResponse(frontend, parsed.queries, parsed)

    @routes.api_route("/classify", methods=["POST", "PUT"])
    async def classify(request: Request) -> Response:
        parsed = read_encode_request(await read_json_object(request), "classify", MAX_ANSWERS)
        return CallResponse(frontend, parsed.queries, parsed)

    @routes.api_route("/v1/rerank", methods=["POST", "PUT"])
    async def rerank(request: Request) -> Response:
        parsed = read_rerank_request(await read_json_object(request), MAX_ANSWERS)
        return CallResponse(frontend, parsed.queries, parsed)

    @routes.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_json_object(request)
        fields = read_fields(body, EmbeddingFields, UNSUPPORTED)
        queries = fields.queries(body, PoolingTask("embed", dimensions=fields.dimensions))
        return CallResponse(frontend, queries, EmbeddingFormat(fields.encoding_format == "base64"))

    @routes.post("/v1/classify")
    async def classes(request: Request) -> Response:
        body = await read_json_object(request)
        queries = read_fields(body, InputFields, UNSUPPORTED).queries(body, PoolingTask("classify"))
        return CallResponse(frontend, queries, ClassFormat())

    return routes


def _probabilities(logits: Vector, info: PoolingInfo) -> Vector:
    if info.problem_type == "regression":
        return logits
    if info.problem_type == "multi_label_classification" or info.size == 1:
        return sigmoid(logits)
    logprobs: Vector = logits - np.logaddexp.reduce(logits)
    return np.exp(logprobs)


def _listing(call: Call, data: list[Json]) -> Json:
    usage = {
        "prompt_tokens": call.num_prompt_tokens,
        "total_tokens": call.num_prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": call.num_cached_tokens},
    }
    metadata = {"weight_version": call.answers[0].generation.weight_version}
    return {"object": "list", "data": data, "model": call.model_name, "usage": usage, "metadata": metadata}
