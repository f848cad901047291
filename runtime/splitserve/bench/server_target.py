"""A server as the target of a benchmark."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop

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
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"{self.url}: {type(error).__name__}: {error}") from None

    async def _generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        async with aiohttp.ClientSession(
            self.url.rstrip("/") + "/",
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_TIMEOUT_S),
        ) as session:
            async with session.get("v1/models") as response:
                await self._check(response)
                model = (await response.json())["data"][0]["id"]
            requests = zip(prompts, output_lengths, strict=True)
            return await asyncio.gather(*(self._complete(session, model, *request) for request in requests))

    async def _complete(self, session: aiohttp.ClientSession, model: str, prompt: list[int], length: int) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": length, "ignore_eos": True, **self.sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("v1/completions", json=body) as response:
            await self._check(response)
            tail = b""  # parsing every event would make this client the bottleneck
            async for data in response.content.iter_any():
                tail = (tail + data)[-TAIL_BYTES:]
        last_event = tail.strip().removesuffix(b"data: [DONE]").strip().rpartition(b"\n")[2]
        try:
            return int(json.loads(last_event.removeprefix(b"data: "))["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{self.url} ended a stream without usage: {last_event[:300]!r}") from None

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if not response.ok:
            raise StartupError(f"{response.url} answered {response.status}: {(await response.text())[:300]}")
