"""OpenAI's routes."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from splitserve.api.body import read_json_object
from splitserve.api.openai_replies import ChatFormat, CompletionFormat
from splitserve.api.openai_requests import UNSUPPORTED_IN_CHAT, UNSUPPORTED_IN_COMPLETIONS, ChatFields, CompletionFields
from splitserve.api.replies import CallResponse, json_response
from splitserve.api.responses_replies import ResponseFormat, refusal_event
from splitserve.api.responses_requests import NOTHING_IS_STORED, ResponseFields
from splitserve.frontend.errors import RequestError, UnavailableError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.service import Frontend


def openai_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    started_at = int(time.time())

    def model_card() -> dict[str, Any]:
        model, name = frontend.catalog.latest, frontend.model_name
        if not name:
            raise UnavailableError("no model is loaded yet")
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "sglang",  # clients tell by this which dialect a server speaks
            "root": name,
            "max_model_len": model and model.info.context_length,
        }

    def model_cards() -> list[dict[str, Any]]:
        base = model_card()
        names = (f"{base['id']}:{name}" for name in sorted(frontend.adapters.loaded))
        return [base, *(base | {"id": name, "parent": base["id"]} for name in names)]

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_json_object(request)
        fields = read_fields(body, CompletionFields, UNSUPPORTED_IN_COMPLETIONS)
        return CallResponse(frontend, fields.queries(body), CompletionFormat(fields))

    @routes.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_json_object(request)
        fields = read_fields(body, ChatFields, UNSUPPORTED_IN_CHAT)
        return CallResponse(frontend, fields.queries(body), ChatFormat(fields))

    @routes.post("/responses")
    async def responses(request: Request) -> Response:
        body = await read_json_object(request)
        fields = ResponseFields.read(body)
        return CallResponse(
            frontend, fields.queries(body), ResponseFormat(fields), last_event=b"", refusal_event=refusal_event
        )

    @routes.get("/responses/{id}")
    @routes.delete("/responses/{id}")
    @routes.get("/responses/{id}/input_items")
    @routes.post("/responses/{id}/cancel")
    async def stored_response() -> Response:
        raise RequestError(404, f"{NOTHING_IS_STORED}; to end a running one, hang up or use /abort_request")

    @routes.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": model_cards()})

    @routes.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        cards = {card["id"]: card for card in model_cards()}
        if name not in cards:
            raise RequestError(404, f"model: this server has {next(iter(cards))!r}, not {name!r}", "model")
        return json_response(cards[name])

    return routes
