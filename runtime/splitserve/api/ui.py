"""`/ui`: the live page, and the two routes that it calls. The page holds no data, so it alone needs no key."""

import base64
import hashlib
import time
from importlib import resources

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from splitserve.api.body import read_json_object
from splitserve.api.openai_replies import ChatFormat
from splitserve.api.openai_requests import UNSUPPORTED_IN_CHAT, ChatFields
from splitserve.api.replies import CallResponse, event, json_response
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import RequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.overview import Overview, describe_journey
from splitserve.frontend.service import Frontend

SCRIPTS = ("elements.js", "plots.js", "workers.js", "journey.js", "chat.js", "main.js")
JOURNEY_INTERVAL_S = 0.5


class ChatWithJourney(ChatFormat):
    """Tells the journey ahead of the tokens, so that a migration shows at its place in the text."""

    def __init__(self, fields: ChatFields) -> None:
        super().__init__(fields)
        self._num_told_legs = 0
        self._told_at = 0.0

    def events(self, call: Call, answer: Answer) -> bytes:
        num_legs = len(answer.generation.journey.legs)
        is_due = (
            answer.finish or num_legs != self._num_told_legs or time.monotonic() > self._told_at + JOURNEY_INTERVAL_S
        )
        return (self._journey_event(answer) if is_due else b"") + super().events(call, answer)

    def failure_events(self, answer: Answer, error: RequestError) -> bytes:
        return self._journey_event(answer) + super().failure_events(answer, error)

    def _journey_event(self, answer: Answer) -> bytes:
        self._num_told_legs, self._told_at = len(answer.generation.journey.legs), time.monotonic()
        return event({"journey": describe_journey(answer)})


def ui_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()
    overview = Overview(frontend)
    html, headers = _assemble_page()

    @routes.get("/")
    async def home() -> Response:
        return RedirectResponse("ui")  # relative, like the page's own URLs, so that it works below a gateway's prefix

    @routes.get("/ui")
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    @routes.get("/ui/state")
    async def state() -> Response:
        return json_response(overview.state(), headers={"cache-control": "no-store"})

    @routes.post("/ui/chat")
    async def chat(request: Request) -> Response:
        body = {"messages": (await read_json_object(request)).get("messages"), "stream": True}
        fields = read_fields(body, ChatFields, UNSUPPORTED_IN_CHAT)
        return CallResponse(frontend, fields.queries(body), ChatWithJourney(fields))

    return routes


def _assemble_page() -> tuple[str, dict[str, str]]:
    """One document, with a policy under which the browser runs nothing else and calls no other server."""
    folder = resources.files("splitserve.api") / "page"
    html, style, *scripts = ((folder / name).read_text("utf-8") for name in ("page.html", "page.css", *SCRIPTS))
    script = "\n".join(scripts)
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("/* style */", style).replace("/* script */", script)
    return html, {"content-security-policy": policy, "cache-control": "no-cache"}


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
