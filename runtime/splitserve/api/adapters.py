"""The routes that load and unload adapters."""

from fastapi import APIRouter, Request, Response

from splitserve.api.body import read_arguments
from splitserve.api.replies import json_response
from splitserve.frontend.adapters import AdapterOutcome, Adapters


def adapter_routes(adapters: Adapters) -> APIRouter:
    routes = APIRouter()

    @routes.post("/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        return _response(await adapters.load(await read_arguments(request)))

    @routes.post("/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        return _response(await adapters.unload(await read_arguments(request)))

    return routes


def _response(outcome: AdapterOutcome) -> Response:
    return json_response(outcome._asdict(), 200 if outcome.success else 400)
