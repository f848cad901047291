"""The routes that need a model's tokenizer and no engine."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from splitserve.api.anthropic_replies import MESSAGES_PATH
from splitserve.api.anthropic_requests import UNSUPPORTED_IN_MESSAGES, MessageFields
from splitserve.api.body import MAX_ANSWERS, read_json_object
from splitserve.api.dialects import Json
from splitserve.api.openai_requests import UNSUPPORTED_IN_CHAT, ChatFields
from splitserve.api.replies import json_response
from splitserve.api.responses_requests import ResponseFields
from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.intake import with_images
from splitserve.frontend.query import Query, split_prompts
from splitserve.frontend.sampling import TokenId
from splitserve.frontend.service import Frontend

MAX_CHARS = 2**21  # tokenizing takes about a hundred times the text's memory
MAX_IDS = 2**21

Result = TypeVar("Result")


class TokenizeFields(msgspec.Struct):
    prompt: str | Annotated[list[str], Meta(max_length=MAX_ANSWERS)]
    add_special_tokens: bool = True


class DetokenizeFields(msgspec.Struct):
    tokens: Annotated[list[TokenId | list[TokenId]], Meta(max_length=MAX_IDS)]
    skip_special_tokens: bool = True


def token_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()
    one_at_a_time = asyncio.Lock()

    async def latest_model() -> ServedModel:
        return frontend.catalog.latest or (await frontend.choose_model())[0]

    async def run(work: Callable[..., Result], *arguments: Any) -> Result:
        async with one_at_a_time:
            return await asyncio.to_thread(work, *arguments)

    async def chat_ids(read: Callable[[Json], Query], body: Json, model: ServedModel) -> list[int]:
        (query,) = await frontend.images.load([await run(read, body)], model, limits_totals=True)
        return await run(_chat_ids, query, model)

    @routes.post("/v1/tokenize")
    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, model = await read_json_object(request), await latest_model()
        if body.get("messages") is None:
            tokens = await run(_tokenize, body, model)
        else:
            token_ids = await chat_ids(_read_chat, body, model)
            tokens = {"tokens": token_ids, "count": len(token_ids)}
        return json_response(tokens | {"max_model_len": model.info.context_length})

    @routes.post("/v1/detokenize")
    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await run(_detokenize, await read_json_object(request), await latest_model()))

    @routes.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        token_ids = await chat_ids(_read_messages, await read_json_object(request), await latest_model())
        return json_response({"input_tokens": len(token_ids)})

    @routes.post("/v1/responses/input_tokens")
    async def count_input_tokens(request: Request) -> Response:
        token_ids = await chat_ids(_read_response, await read_json_object(request), await latest_model())
        return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})

    return routes


def _tokenize(body: Json, model: ServedModel) -> Json:
    fields, tokenizer = read_fields(body, TokenizeFields), model.require_tokenizer("prompt")
    texts = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
    if (num_chars := sum(map(len, texts))) > MAX_CHARS:
        raise BadRequestError("prompt", f"has {num_chars} characters, and may have {MAX_CHARS}")
    batch = [
        tokenizer.encode(text, "prompt", MAX_CHARS, add_special_tokens=fields.add_special_tokens) for text in texts
    ]
    if isinstance(fields.prompt, str):
        return {"tokens": batch[0], "count": len(batch[0])}
    return {"tokens": batch, "count": list(map(len, batch))}


def _detokenize(body: Json, model: ServedModel) -> Json:
    fields, tokenizer = read_fields(body, DetokenizeFields), model.require_tokenizer("tokens")
    batch, is_batch = split_prompts("tokens", fields.tokens)
    if (num_ids := sum(map(len, batch))) > MAX_IDS:
        raise BadRequestError("tokens", f"has {num_ids} ids, and may have {MAX_IDS}")
    if any(max(token_ids, default=0) >= model.info.vocab_size for token_ids in batch):
        raise BadRequestError("tokens", f"has an id outside the vocabulary of {model.info.vocab_size}")
    texts = [tokenizer.decode(token_ids, skip_special_tokens=fields.skip_special_tokens) for token_ids in batch]
    return {"text": texts if is_batch else texts[0]}


def _read_chat(body: Json) -> Query:
    if body.get("prompt") is not None:
        raise BadRequestError("prompt", "give either this or messages")
    return read_fields(body, ChatFields, UNSUPPORTED_IN_CHAT).queries(body)[0]


def _read_messages(body: Json) -> Query:
    return read_fields(body, MessageFields, UNSUPPORTED_IN_MESSAGES).as_query(body)


def _read_response(body: Json) -> Query:
    return ResponseFields.read(body).queries(body)[0]


def _chat_ids(query: Query, model: ServedModel) -> list[int]:
    """Clients count in order to learn whether a chat fits, so it may be longer than the context."""
    _, token_ids = model.require_chat(query.names.prompt).settle(query, max(model.info.context_length, MAX_CHARS // 16))
    return with_images(query, token_ids, model)[0]
