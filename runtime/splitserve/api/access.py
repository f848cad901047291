"""Who may call what."""

import hmac
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.api.control import CONTROL_PATHS, PROBE_PATHS
from splitserve.api.replies import json_response


@dataclass(frozen=True)
class AccessRules:
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)
    allows_control: bool


class AccessMiddleware:
    """Plain ASGI, and it hands `send` on untouched, so a stream pays nothing per token for it."""

    def __init__(self, app: ASGIApp, rules: AccessRules) -> None:
        self._app = app
        self._rules = rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        rules, path = self._rules, scope["path"]
        if path in PROBE_PATHS or scope["method"] == "OPTIONS":
            return None
        key = rules.api_key
        if path in CONTROL_PATHS:
            if not rules.allows_control:
                return json_response({"error": "a router beyond loopback needs --admin-api-key for this route"}, 403)
            key = rules.admin_key or key
        if key is None or _has_bearer(scope, key):
            return None
        response = json_response({"error": "Unauthorized"}, 401)
        response.headers["www-authenticate"] = "Bearer"
        return response


def _has_bearer(scope: Scope, key: str) -> bool:
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), key.encode())
