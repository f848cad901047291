"""`/configure_logging`."""

from fastapi import APIRouter, Request, Response

from splitserve.api.body import GET_OR_POST, read_arguments
from splitserve.frontend.request_log import RequestLog


def logging_routes(request_log: RequestLog) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/configure_logging", methods=GET_OR_POST)
    async def configure_logging(request: Request) -> Response:
        await request_log.configure(await read_arguments(request))
        return Response()

    return routes
