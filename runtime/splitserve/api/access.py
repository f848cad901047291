"""Who may call what."""

import hmac
import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.api.anthropic_replies import MESSAGES_PATH, describe_anthropic_error
from splitserve.api.replies import json_response
from splitserve.frontend.errors import BadRequestError, RequestError
from splitserve.protocol.report import REPORT_PATH

OPEN_PATHS = frozenset({"/ready", "/engines", REPORT_PATH, "/", "/ui"})
OPEN_PREFIXES = ("/health", "/metrics")

Keys = Callable[[], Sequence[bytes]]  # those that are valid now


@dataclass(frozen=True)
class AccessRules:
    api_key: Keys | None
    admin_key: Keys | None
    allows_control: bool
    is_loopback: bool = False

    def check_may_connect(self, field: str, host: object) -> None:
        """Without a key, only this machine's own programs can have the server connect, and only to each other."""
        if not (self.api_key or self.admin_key or (self.is_loopback and _is_loopback(host))):
            raise BadRequestError(
                field, "a server without --admin-api-key connects only to loopback, and only if it listens there alone"
            )


class AccessMiddleware:
    """Plain ASGI, and it hands `send` on untouched, so a stream pays nothing per token for it."""

    def __init__(self, app: ASGIApp, rules: AccessRules, admin_paths: frozenset[str]) -> None:
        self._app = app
        self._rules = rules
        self._admin_paths = admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        rules, path = self._rules, scope["path"]
        if path in OPEN_PATHS or path.startswith(OPEN_PREFIXES) or scope["method"] == "OPTIONS":
            return None
        keys = rules.api_key
        if path.rstrip("\n") in self._admin_paths:  # a route's pattern ends in `$`, which lets a newline follow
            if not rules.allows_control:
                return json_response({"error": "a router beyond loopback needs --admin-api-key for this route"}, 403)
            keys = rules.admin_key or keys
        if keys is None or _has_key(scope, keys()):
            return None
        if path.startswith(MESSAGES_PATH):
            return json_response(describe_anthropic_error(RequestError(401, "Unauthorized")), 401)
        response = json_response({"error": "Unauthorized"}, 401)
        response.headers["www-authenticate"] = "Bearer"
        return response


def _is_loopback(host: object) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(str(host)).is_loopback
    except ValueError:
        return False


def _has_key(scope: Scope, keys: Sequence[bytes]) -> bool:
    """As a bearer token, or in the header that Anthropic's clients use."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key"))
    return any(hmac.compare_digest(each.strip(), key) for each in offered if each is not None for key in keys)
