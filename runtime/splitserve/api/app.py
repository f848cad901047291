"""The routes, put together."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware

from splitserve.api.access import AccessMiddleware, AccessRules
from splitserve.api.control import Probes, control_routes, status_routes
from splitserve.api.native import native_routes
from splitserve.api.openai import openai_routes
from splitserve.api.replies import describe_error, json_response
from splitserve.frontend.errors import RequestError
from splitserve.frontend.service import Frontend


def build_app(frontend: Frontend, probes: Probes, rules: AccessRules, extra_routes: Sequence[APIRouter]) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={RequestError: _error_response})
    for routes in (openai_routes(frontend), native_routes(frontend), status_routes(frontend, probes), *extra_routes):
        app.include_router(routes)
    app.include_router(control_routes(frontend))
    app.add_middleware(AccessMiddleware, rules=rules)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: RequestError) -> Response:
    description = describe_error(error)
    is_openai = request.scope["path"].startswith("/v1/")
    return json_response(description if is_openai else {"error": description}, error.status_code)
