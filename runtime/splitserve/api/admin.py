"""The routes that act on every engine."""

import logging

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from splitserve.api.body import GET_OR_POST, read_arguments
from splitserve.api.replies import json_response
from splitserve.frontend.control import Control
from splitserve.frontend.errors import RequestError
from splitserve.routing.answers import problems_of

logger = logging.getLogger(__name__)


def control_routes(control: Control) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/flush_cache", methods=GET_OR_POST)
    async def flush_cache(request: Request) -> Response:
        try:
            await control.flush_cache(await read_arguments(request))
        except RequestError as error:
            return PlainTextResponse(f"Cache not flushed: {error}\n", error.status_code)
        return PlainTextResponse("Cache flushed.\n")

    @routes.api_route("/clear_hicache_storage_backend", methods=GET_OR_POST)
    @routes.post("/hicache/storage-backend/clear")
    async def clear_storage() -> Response:
        try:
            await control.clear_storage()
        except RequestError as error:
            return PlainTextResponse(f"Storage not cleared: {error}\n", error.status_code)
        return PlainTextResponse("Storage cleared.\n")

    @routes.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        await control.abort(await read_arguments(request))
        return Response()

    @routes.post("/pause_generation")
    async def pause_generation(request: Request) -> Response:
        await control.pause(await read_arguments(request))
        return json_response({"message": "Generation is paused.", "status": "ok"})

    @routes.post("/continue_generation")
    async def continue_generation() -> Response:
        await control.resume()
        return json_response({"message": "Generation goes on.", "status": "ok"})

    @routes.api_route("/release_memory_occupation", methods=GET_OR_POST)
    async def release_memory_occupation(request: Request) -> Response:
        await control.release_memory(await read_arguments(request))
        return json_response(None)

    @routes.api_route("/resume_memory_occupation", methods=GET_OR_POST)
    async def resume_memory_occupation(request: Request) -> Response:
        await control.resume_memory(await read_arguments(request))
        return json_response(None)

    @routes.api_route("/slow_down", methods=GET_OR_POST)
    async def slow_down(request: Request) -> Response:
        await control.slow_down(await read_arguments(request))
        return json_response(None)

    @routes.api_route("/set_internal_state", methods=["POST", "PUT"])
    async def set_internal_state(request: Request) -> Response:
        answers = await control.change_settings(await read_arguments(request))
        for problem in problems_of(answers):
            logger.warning("/set_internal_state was refused by %s", problem)
        return json_response([answer.problem is None for answer in answers])

    @routes.api_route("/start_profile", methods=GET_OR_POST)
    async def start_profile(request: Request) -> Response:
        await control.start_profile(await read_arguments(request))
        return PlainTextResponse("Start profiling.\n")

    @routes.api_route("/stop_profile", methods=GET_OR_POST)
    async def stop_profile() -> Response:
        return PlainTextResponse("".join(f"{line}\n" for line in ["Stop profiling.", *await control.stop_profile()]))

    return routes
