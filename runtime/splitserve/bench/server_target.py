"""A server as the target of a benchmark."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop

from splitserve.bench.client import CONNECT_TIMEOUT_S, FAILURES, check_status, describe_failure, first_listed_model
from splitserve.credentials import hide_credentials
from splitserve.errors import StartupError

SILENCE_TIMEOUT_S = 600
TAIL_BYTES = 4096


@dataclass(frozen=True)
class ServerTarget:
    """Streams from `/v1/completions`, one connection per request."""

    url: str
    api_key: str | None
    sampling: dict[str, Any]

    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        try:
            return uvloop.run(self._generate(prompts, output_lengths))
        except FAILURES as error:
            raise StartupError(f"{hide_credentials(self.url)}: {describe_failure(error, SILENCE_TIMEOUT_S)}") from None

    async def _generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        async with aiohttp.ClientSession(
            self.url.rstrip("/") + "/",
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S),
        ) as session:
            async with session.get("v1/models") as response:
                if (model := await first_listed_model(response)) is None:
                    raise ValueError("/v1/models lists no model")
            requests = zip(prompts, output_lengths, strict=True)
            return await asyncio.gather(*(self._complete(session, model, *request) for request in requests))

    async def _complete(self, session: aiohttp.ClientSession, model: str, prompt: list[int], length: int) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": length, "ignore_eos": True, **self.sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("v1/completions", json=body) as response:
            await check_status(response)
            tail = b""  # parsing every event would make this client the bottleneck
            async for data in response.content.iter_any():
                tail = (tail + data)[-TAIL_BYTES:]
        last_event = tail.strip().removesuffix(b"data: [DONE]").strip().rpartition(b"\n")[2]
        try:
            return int(json.loads(last_event.removeprefix(b"data: "))["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"a stream ended without usage: {last_event!r}") from None
