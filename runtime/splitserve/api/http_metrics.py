"""Counts HTTP requests and responses. A label is never a client's own text, so the number of series is bounded."""

from collections.abc import Awaitable, Iterable

from fastapi import APIRouter
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.frontend.metrics import Metrics

METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
OTHER = "other"
CLIENT_LEFT = "499"  # as nginx has it


class CountingMiddleware:
    """Plain ASGI, and it hands `receive` on untouched, so a route still sees its client leave."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routers: Iterable[APIRouter]) -> None:
        self._app = app
        self._metrics = metrics
        routes = [route for router in routers for route in router.routes if isinstance(route, Route)]
        self._fixed_paths = {route.path for route in routes if not route.param_convertors}
        self._patterns = {route.path_format: route.path_regex for route in routes if route.param_convertors}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        labels = (self._endpoint(scope["path"]), scope["method"] if scope["method"] in METHODS else OTHER)
        status = CLIENT_LEFT

        def note_status(message: Message) -> Awaitable[None]:  # no coroutine, since each token passes through
            nonlocal status
            if "status" in message:
                status = str(message["status"])
            return send(message)

        self._metrics.http_requests.labels(*labels).inc()
        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = "500"
            raise
        finally:
            self._metrics.http_responses.labels(*labels, status).inc()

    def _endpoint(self, path: str) -> str:
        if path in self._fixed_paths:
            return path
        return next((template for template, pattern in self._patterns.items() if pattern.match(path)), OTHER)
