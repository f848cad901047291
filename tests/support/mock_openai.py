"""An OpenAI-style server of known timing that shares no code with ours, on a clock that waits for no real time.

It runs in its client's event loop, behind a Unix socket, where what is written can be read at once. So the clock may
jump to the next timer whenever no socket is ready, and every time that the client measures is exact.
"""

import asyncio
import json
import selectors

import aiohttp
from aiohttp import web


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if ready := super().select(0):
            return ready
        assert timeout is not None, "nothing is left to happen"
        self.now += timeout
        return []


class _JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumper = _JumpingSelector()
        super().__init__(self._jumper)

    def time(self):
        return self._jumper.now


class MockServer:
    """A request's fields `first_ms` and `next_ms` set its pace, and `fault` what goes wrong after its first token.

    A token is a word. Requests wait for one of `num_seats`, and the prefix cache is perfect.
    """

    def __init__(self, monkeypatch, socket_path):
        self.num_seats = 1000
        self.tokens_per_event = 1
        self.refused_field = None
        self.key = None
        self.seen = []  # the path, body and arrival time of each request
        self._path = str(socket_path)
        self._cached = []
        monkeypatch.setattr(aiohttp, "TCPConnector", lambda limit: aiohttp.UnixConnector(self._path, limit=limit))
        monkeypatch.setattr(asyncio, "run", self._run_beside)

    def _run_beside(self, client):
        async def both():
            self._seats = asyncio.Semaphore(self.num_seats)
            app = web.Application()
            app.router.add_get("/v1/models", self._list_models)
            app.router.add_post("/v1/{route:(chat/)?completions}", self._complete)
            runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
            await runner.setup()
            await web.UnixSite(runner, self._path).start()
            try:
                return await client
            finally:
                await runner.cleanup()

        with asyncio.Runner(loop_factory=_JumpingLoop) as runner:
            return runner.run(both())

    async def _list_models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": "mock $model$"}]})

    async def _complete(self, request):
        body = await request.json()
        self.seen.append((request.path, body, asyncio.get_running_loop().time()))
        if self.refused_field in body:
            return web.json_response({"error": {"message": f"unknown field {self.refused_field}"}}, status=400)
        if body.get("fault") == "busy":
            return web.Response(status=503, text="try \x1b[31mlater")
        if body.get("fault") == "no stream":
            return web.json_response({"choices": [{"text": "all at once"}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async with self._seats:
            async for event in self._events(body):
                line = f"data: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode()
                for part in (b": a comment\n\n", line[:9], line[9:]):
                    await response.write(part)
        return response

    async def _events(self, body):
        is_chat, num_tokens = "messages" in body, body.get("max_tokens", 5)
        prompt = " ".join(each["content"] for each in body["messages"]) if is_chat else body["prompt"]
        words = prompt.split() if isinstance(prompt, str) else prompt
        num_cached = max((_common_length(words, each) for each in self._cached), default=0)
        self._cached.append(words)
        if is_chat:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        await asyncio.sleep(body.get("first_ms", 100) / 1000)
        for first in range(0, num_tokens, self.tokens_per_event):
            count = min(self.tokens_per_event, num_tokens - first)
            if first and (fault := body.get("fault")):
                if fault != "cut":
                    await asyncio.sleep(1000 if fault == "silence" else 0)
                    yield {"error": {"error": {"message": "it broke"}}, "abort": _ending("abort")}.get(fault, "<html>")
                return
            await asyncio.sleep(count * body.get("next_ms", 10) / 1000 if first else 0)
            text = " la" * count
            yield {"choices": [{"delta": {"content": text}} if is_chat else {"text": text}], "usage": None}
        yield _ending("length")
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": len(words), "prompt_tokens_details": {"cached_tokens": num_cached}}
            yield {"choices": [], "usage": usage | {"completion_tokens": num_tokens}}
        yield "[DONE]"


def _ending(reason):
    return {"choices": [{"finish_reason": reason}]}


def _common_length(first, second):
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
