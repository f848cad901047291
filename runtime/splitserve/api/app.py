"""The routes, put together."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.routing import Route

from splitserve.api.access import AccessMiddleware, AccessRules
from splitserve.api.adapters import adapter_routes
from splitserve.api.admin import control_routes
from splitserve.api.anthropic import anthropic_routes
from splitserve.api.anthropic_replies import MESSAGES_PATH, describe_anthropic_error
from splitserve.api.http_metrics import CountingMiddleware
from splitserve.api.logs import logging_routes
from splitserve.api.native import native_routes
from splitserve.api.openai import openai_routes
from splitserve.api.pooling import pooling_routes
from splitserve.api.replies import describe_error, json_response
from splitserve.api.sessions import session_routes
from splitserve.api.status import Probes, status_routes
from splitserve.api.tokens import token_routes
from splitserve.api.ui import ui_routes
from splitserve.api.weights import trainer_routes, version_routes, weight_routes
from splitserve.frontend.errors import RequestError
from splitserve.frontend.service import Frontend


def build_app(
    frontend: Frontend,
    probes: Probes,
    rules: AccessRules,
    extra_routes: Sequence[APIRouter],
    sse_keep_alive_s: float | None,
) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={RequestError: _error_response})
    app.state.sse_keep_alive_s = sse_keep_alive_s
    admin_routes = [
        control_routes(frontend.control),
        weight_routes(frontend.weights),
        trainer_routes(frontend.trainers, rules),
        adapter_routes(frontend.adapters),
        logging_routes(frontend.request_log),
    ]
    routers = [
        openai_routes(frontend),
        native_routes(frontend),
        anthropic_routes(frontend),
        pooling_routes(frontend),
        token_routes(frontend),
        status_routes(frontend, probes),
        *extra_routes,
        session_routes(frontend.sessions),
        version_routes(frontend.weights),
        ui_routes(frontend),
        *admin_routes,
    ]
    for routes in routers:
        app.include_router(routes)
    admin_paths = frozenset(each.path for routes in admin_routes for each in routes.routes if isinstance(each, Route))
    app.add_middleware(AccessMiddleware, rules=rules, admin_paths=admin_paths)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(CountingMiddleware, metrics=frontend.metrics, routers=routers)
    return app


async def _error_response(request: Request, error: RequestError) -> Response:
    if request.scope["path"].startswith(MESSAGES_PATH):
        return json_response(describe_anthropic_error(error), error.status_code, error.headers)
    description = describe_error(error)
    if not request.scope["path"].startswith("/v1/"):
        description = description | {"error": description}  # SGLang nests some errors and not others
    return json_response(description, error.status_code, error.headers)
