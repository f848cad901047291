"""The routes that read and replace the weights."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from splitserve.api.access import AccessRules
from splitserve.api.body import GET_OR_POST, read_arguments
from splitserve.api.replies import json_response
from splitserve.frontend.errors import BadRequestError, RequestError
from splitserve.frontend.trainer_groups import TrainerGroups, verdict_of
from splitserve.frontend.weight_updates import WeightUpdates, outcome_of

UPLOAD_SILENCE_S = 60.0  # an upload keeps all other updates waiting


def weight_routes(weights: WeightUpdates) -> APIRouter:
    routes = APIRouter()

    @routes.post("/update_weights_from_disk")
    async def update_weights_from_disk(request: Request) -> Response:
        return await _update_response(weights.from_disk(await read_arguments(request)))

    @routes.post("/update_weights_from_tensor")
    async def update_weights_from_tensor(request: Request) -> Response:
        return await _update_response(weights.from_tensors(request.query_params, _safetensors_file(request)))

    @routes.post("/update_weight_version")
    async def update_weight_version(request: Request) -> Response:
        try:
            version = await weights.set_version(await read_arguments(request))
        except RequestError as error:
            return json_response({"success": False, "message": str(error)}, error.status_code)
        return json_response({"success": True, "message": f"The version is now {version}.", "new_version": version})

    @routes.api_route("/get_weights_by_name", methods=GET_OR_POST)
    async def get_weights_by_name(request: Request) -> Response:
        return json_response(await weights.read(await read_arguments(request)))

    return routes


def trainer_routes(trainers: TrainerGroups, rules: AccessRules) -> APIRouter:
    routes = APIRouter()

    async def join(values: Mapping[str, Any]) -> str:
        rules.check_may_connect("master_address", values.get("master_address", "localhost"))
        return await trainers.join(values)

    @routes.post("/init_weights_update_group")
    async def init_weights_update_group(request: Request) -> Response:
        return await _group_response(join(await read_arguments(request)))

    @routes.post("/update_weights_from_distributed")
    async def update_weights_from_distributed(request: Request) -> Response:
        return await _update_response(trainers.update(await read_arguments(request)))

    @routes.post("/destroy_weights_update_group")
    async def destroy_weights_update_group(request: Request) -> Response:
        return await _group_response(trainers.leave(await read_arguments(request)))

    return routes


def version_routes(weights: WeightUpdates) -> APIRouter:
    routes = APIRouter()

    @routes.get("/get_weight_version")
    async def get_weight_version() -> Response:
        return json_response({"weight_version": weights.version()})

    return routes


async def _update_response(update: Awaitable[int]) -> Response:
    outcome = await outcome_of(update)
    return json_response(outcome._asdict(), 200 if outcome.success else 400)


async def _group_response(change: Awaitable[str]) -> Response:
    success, message = await verdict_of(change)
    return json_response({"success": success, "message": message}, 200 if success else 400)


async def _safetensors_file(request: Request) -> AsyncIterator[bytes]:
    if "json" in request.headers.get("content-type", ""):
        raise BadRequestError(
            "serialized_named_tensors",
            "pickles are never loaded; send a safetensors file as the body, with the type application/octet-stream",
        )
    chunks = request.stream()
    try:
        while True:
            async with asyncio.timeout(UPLOAD_SILENCE_S):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk
    except TimeoutError:
        raise BadRequestError(None, f"no more of the body came for {UPLOAD_SILENCE_S:g} s") from None
    except ClientDisconnect:
        raise BadRequestError(None, "the body ended early") from None
