"""Probes, metrics, the lists of workers and engines, and the report for the operator."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from splitserve.api.replies import json_response
from splitserve.frontend.reporting import Reporter
from splitserve.frontend.service import Frontend
from splitserve.protocol.report import REPORT_PATH


@dataclass(frozen=True)
class Probes:
    """Each gives the reason why the answer is no, or None."""

    health: Callable[[], str | None]
    readiness: Callable[[], str | None]


def status_routes(frontend: Frontend, probes: Probes) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return probe_response(probes.health())

    @routes.get("/ready")
    async def ready() -> Response:
        return probe_response(probes.readiness())

    @routes.get("/workers")
    async def workers() -> Response:
        return json_response({"workers": frontend.pool.describe()})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await frontend.metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    return routes


def router_routes(reporter: Reporter) -> APIRouter:
    routes = APIRouter()

    @routes.get(REPORT_PATH)
    async def report() -> Response:
        return json_response(reporter.report())

    return routes


def worker_routes(probes: Probes, list_engines: Callable[[], list[dict[str, object]]]) -> APIRouter:
    routes = APIRouter()

    @routes.get("/engines")
    async def engines() -> Response:
        if problem := probes.readiness():
            return probe_response(problem)
        return json_response({"pid": os.getpid(), "engines": list_engines()})

    return routes


def probe_response(problem: str | None) -> Response:
    return Response() if problem is None else PlainTextResponse(f"{problem}\n", 503)
