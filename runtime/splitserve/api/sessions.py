"""The routes that open and close sessions."""

from fastapi import APIRouter, Request, Response

from splitserve.api.body import GET_OR_POST, read_arguments
from splitserve.api.replies import json_response
from splitserve.frontend.sessions import Sessions


def session_routes(sessions: Sessions) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/open_session", methods=GET_OR_POST)
    async def open_session(request: Request) -> Response:
        return json_response(await sessions.open(await read_arguments(request)))

    @routes.api_route("/close_session", methods=GET_OR_POST)
    async def close_session(request: Request) -> Response:
        await sessions.close(await read_arguments(request))
        return Response()

    return routes
