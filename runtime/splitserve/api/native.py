"""`/generate`."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from splitserve.api.body import MAX_ANSWERS, read_json_object
from splitserve.api.replies import CallResponse, describe_error, event
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import RequestError
from splitserve.frontend.native import GenerateRequest, read_request
from splitserve.frontend.service import Frontend


@dataclass(frozen=True)
class NativeFormat:
    request: GenerateRequest

    def whole(self, call: Call) -> object:
        return self.request.whole_reply(call)

    def events(self, call: Call, answer: Answer) -> bytes:
        return event(self.request.event(answer))

    def closing_events(self, call: Call) -> bytes:
        return b""

    def failure_events(self, answer: Answer, error: RequestError) -> bytes:
        return event(self.request.event(answer) | {"error": describe_error(error)})


def native_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        parsed = read_request(await read_json_object(request), MAX_ANSWERS)
        return CallResponse(frontend, parsed.queries, NativeFormat(parsed))

    return routes
