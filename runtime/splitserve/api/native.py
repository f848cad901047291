"""`/generate` and `/v1/score`."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from splitserve.api.body import MAX_ANSWERS, read_json_object
from splitserve.api.replies import CallResponse, describe_error, event
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import RequestError
from splitserve.frontend.native import read_request
from splitserve.frontend.native_replies import NativeReplies
from splitserve.frontend.score import ScoreRequest, read_score_request
from splitserve.frontend.service import Frontend


@dataclass(frozen=True)
class NativeFormat:
    replies: NativeReplies

    def whole(self, call: Call) -> object:
        return self.replies.whole(call)

    def events(self, call: Call, answer: Answer) -> bytes:
        return event(self.replies.event(answer))

    def closing_events(self, call: Call) -> bytes:
        return b""

    def failure_events(self, answer: Answer, error: RequestError) -> bytes:
        return event(self.replies.event(answer) | {"error": describe_error(error)})


@dataclass(frozen=True)
class ScoreFormat:
    request: ScoreRequest

    def whole(self, call: Call) -> object:
        usage = {
            "prompt_tokens": call.num_prompt_tokens,
            "completion_tokens": 0,
            "total_tokens": call.num_prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": call.num_cached_tokens},
        }
        return {
            "object": "scoring",
            "scores": self.request.scores(call),
            "model": call.model_name,
            "usage": usage,
            "metadata": {"weight_version": call.answers[0].generation.weight_version},
        }


def native_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        parsed = read_request(await read_json_object(request), MAX_ANSWERS)
        reply_format = NativeFormat(parsed.replies)
        return CallResponse(frontend, parsed.queries, reply_format, outlives_client=parsed.outlives_client)

    @routes.post("/v1/score")
    async def score(request: Request) -> Response:
        parsed = read_score_request(await read_json_object(request), MAX_ANSWERS)
        return CallResponse(frontend, parsed.queries, ScoreFormat(parsed))

    return routes
