"""Probes, metrics, and the routes that act on the whole server."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from splitserve.api.body import read_json_object
from splitserve.api.replies import json_response
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.service import Frontend

CONTROL_PATHS = frozenset({"/flush_cache", "/abort_request"})
PROBE_PATHS = frozenset({"/health", "/ready", "/metrics", "/engines"})
FLUSH_RETRY_INTERVAL_S = 0.1


@dataclass(frozen=True)
class Probes:
    """Each gives the reason why the answer is no, or None."""

    health: Callable[[], str | None]
    readiness: Callable[[], str | None]


class FlushFields(msgspec.Struct):
    timeout: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0.0


class AbortFields(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False


def status_routes(frontend: Frontend, probes: Probes) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return _probe_response(probes.health())

    @routes.get("/ready")
    async def ready() -> Response:
        return _probe_response(probes.readiness())

    @routes.get("/workers")
    async def workers() -> Response:
        return json_response({"workers": frontend.pool.describe()})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(frontend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def worker_routes(probes: Probes, engine_ports: Callable[[], list[int]]) -> APIRouter:
    routes = APIRouter()

    @routes.get("/engines")
    async def engines() -> Response:
        if problem := probes.readiness():
            return _probe_response(problem)
        return json_response({"pid": os.getpid(), "engines": [{"port": port} for port in engine_ports()]})

    return routes


def control_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache(request: Request) -> Response:
        deadline = time.monotonic() + read_fields(request.query_params, FlushFields, {}).timeout
        while problems := await frontend.flush_cache():
            if time.monotonic() >= deadline or frontend.refusal:
                return PlainTextResponse(f"Cache not flushed: {'; '.join(problems)}\n", 400)
            await asyncio.sleep(FLUSH_RETRY_INTERVAL_S)
        return PlainTextResponse("Cache flushed.\n")

    @routes.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        fields = read_fields(await read_json_object(request), AbortFields, {})
        if not fields.rid and not fields.abort_all:
            raise BadRequestError("rid", "give a request's id, or set abort_all")
        frontend.abort(None if fields.abort_all else fields.rid)
        return Response()

    return routes


def _probe_response(problem: str | None) -> Response:
    return Response() if problem is None else PlainTextResponse(f"{problem}\n", 503)
