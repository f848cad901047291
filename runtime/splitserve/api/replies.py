"""Sends a call's answers to an HTTP client, whole or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Protocol, cast

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.api.event_stream import EventStream
from splitserve.frontend.answer import Answer
from splitserve.frontend.call import MAX_INLINE_RECORD_BYTES, Call, raise_if_failed
from splitserve.frontend.errors import RequestError
from splitserve.frontend.query import Query
from splitserve.frontend.service import Frontend

DONE = b"data: [DONE]\n\n"


class WholeFormat(Protocol):
    def whole(self, call: Call) -> object: ...


class ReplyFormat(WholeFormat, Protocol):
    """That of a route which can also stream."""

    def events(self, call: Call, answer: Answer) -> bytes:
        """What to stream now that `answer` has grown or finished; perhaps nothing."""

    def closing_events(self, call: Call) -> bytes: ...

    def failure_events(self, answer: Answer, error: RequestError) -> bytes: ...


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def json_response(payload: object, status_code: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(payload), status_code, headers, media_type="application/json")


def describe_error(error: RequestError) -> dict[str, Any]:
    kind = HTTPStatus(error.status_code).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"object": "error", "message": str(error), "type": kind, "param": error.field, "code": error.status_code}


class CallResponse(Response):
    """Runs a call for as long as its client stays.

    `refusal_event` tells of a failure before the first token, if keep-alives have made it too late for a status code.
    """

    def __init__(
        self,
        frontend: Frontend,
        queries: Sequence[Query],
        reply_format: WholeFormat,
        *,
        last_event: bytes = DONE,
        refusal_event: Callable[[RequestError], bytes] = lambda error: event({"error": describe_error(error)}),
        outlives_client: bool = False,
    ) -> None:
        super().__init__()
        self._frontend = frontend
        self._queries = queries
        self._format = reply_format
        self._last_event = last_event
        self._refusal_event = refusal_event
        self._outlives_client = outlives_client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._outlives_client:
            await self._answer(scope, receive, send)
            return
        answering = asyncio.create_task(self._answer(scope, receive, send))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            done, _ = await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()
        if answering in done:
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        frontend, queries = self._frontend, self._queries
        opening = frontend.tracer.follow(
            frontend.call(queries), queries, scope["method"], scope["path"], scope["headers"]
        )
        if not self._queries[0].is_streaming:
            async with opening as call:
                response = await call.reply(self._whole)
                await response(scope, receive, send)
            return
        with contextlib.closing(EventStream(send, scope["app"].state.sse_keep_alive_s)) as stream:
            try:
                async with opening as call:
                    await self._stream(call, cast(ReplyFormat, self._format), stream)
            except RequestError as error:
                if not stream.has_begun:
                    raise
                await stream.write(self._refusal_event(error) + self._last_event, is_last=True)

    def _whole(self, call: Call) -> Response:
        return json_response(self._format.whole(call))

    async def _stream(self, call: Call, reply_format: ReplyFormat, stream: EventStream) -> None:
        is_first = True
        async for answer in call:
            if is_first:
                raise_if_failed(answer)
                is_first = False
            if answer.finish is not None and (error := answer.error):
                ending = reply_format.failure_events(answer, error)
                break
            if answer.generation.record_bytes and answer.num_record_bytes > MAX_INLINE_RECORD_BYTES:
                await stream.write(await asyncio.to_thread(reply_format.events, call, answer))
            else:
                await stream.write(reply_format.events(call, answer))
        else:
            ending = reply_format.closing_events(call)
        await stream.write(ending + self._last_event, is_last=True)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
