"""One streamed request to any OpenAI-compatible server, and when its parts came."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from splitserve.bench.loads import Json
from splitserve.credentials import hide_credentials
from splitserve.errors import StartupError

MAX_EVENT_BYTES = 2**20
MAX_QUOTED = 300
CONNECT_TIMEOUT_S = 30
FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class Exchange:
    """Times are those of the event loop. Counts are the server's, and None where it gave none."""

    sent_s: float = 0.0
    ended_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)  # of the events that brought output
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    api_key: str | None
    model: str | None  # None: the first that the server lists
    defaults: Json  # a request's own fields win over these
    overrides: Json  # and these over a request's; None leaves a field out
    timeout_s: float


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator["Client"]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        read_bufsize=MAX_EVENT_BYTES,
    ) as session:
        yield Client(session, endpoint, endpoint.model or await _first_model(session, endpoint))


async def _first_model(session: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    url = f"{endpoint.url}/v1/models"
    try:
        async with asyncio.timeout(endpoint.timeout_s), session.get(url, allow_redirects=False) as response:
            model = await first_listed_model(response)
    except FAILURES as error:
        raise StartupError(f"{hide_credentials(url)}: {describe_failure(error, endpoint.timeout_s)}") from None
    if model is None:
        raise StartupError(f"{hide_credentials(url)} lists no model; name one with --model-name")
    return model


async def first_listed_model(response: aiohttp.ClientResponse) -> str | None:
    """In a reply of `/v1/models`."""
    await check_status(response)
    try:
        return str((await response.json(content_type=None))["data"][0]["id"])
    except (LookupError, TypeError):
        return None


class Client:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, model: str) -> None:
        self.model = model
        self._session = session
        self._endpoint = endpoint
        self._now = asyncio.get_running_loop().time

    async def ask(self, request: Json, exchange: Exchange) -> str:
        """Fills `exchange` in, and returns the answer's text. A failure is noted there, and never tried again."""
        endpoint = self._endpoint
        url = f"{endpoint.url}/v1/{'chat/' if 'messages' in request else ''}completions"
        fixed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        fields = endpoint.defaults | request | fixed | endpoint.overrides
        body = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        exchange.sent_s, text = self._now(), ""
        try:
            async with (
                asyncio.timeout(endpoint.timeout_s),
                self._session.post(
                    url, data=body, headers={"Content-Type": "application/json"}, allow_redirects=False
                ) as response,
            ):
                await check_status(response)
                text = await self._read(response, exchange)
        except FAILURES as error:
            exchange.error = describe_failure(error, endpoint.timeout_s)
        exchange.ended_s = self._now()
        return text

    async def _read(self, response: aiohttp.ClientResponse, exchange: Exchange) -> str:
        pieces: list[str] = []
        is_whole = False
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            if (data := line[5:].strip()) == b"[DONE]":
                is_whole = True
            elif data:
                pieces.append(_take(data, self._now(), exchange))
        if not exchange.token_times_s:
            raise ValueError(f"the reply, of type {response.content_type}, streamed no output")
        if not is_whole and exchange.finish_reason is None:
            raise ValueError("the stream ended in mid-answer")
        if exchange.finish_reason in ("abort", "error"):
            raise ValueError(f"the answer ended with the reason {exchange.finish_reason}")
        return "".join(pieces)


def _take(data: bytes, now_s: float, exchange: Exchange) -> str:
    """Notes an event in `exchange`, and returns its text."""
    try:
        event = _decode_event(data)
    except msgspec.DecodeError as error:
        raise ValueError(f"an event is not OpenAI's: {error}") from None
    if event.error:
        message = event.error.get("message") if isinstance(event.error, dict) else None
        raise ValueError(f"the stream reported an error: {message or event.error}")
    if usage := event.usage:
        exchange.prompt_tokens, exchange.output_tokens = usage.prompt_tokens, usage.completion_tokens
        exchange.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    if not event.choices:
        return ""
    choice = event.choices[0]
    delta = choice.delta or _Delta()
    text = choice.text or delta.content or ""
    exchange.finish_reason = choice.finish_reason or exchange.finish_reason
    has_output = text or delta.reasoning_content or delta.reasoning or delta.refusal or delta.tool_calls
    # An event with a role alone is no token. An answer of tokens without text shows only in its end.
    if has_output or (choice.finish_reason and not exchange.token_times_s):
        exchange.token_times_s.append(now_s)
    return text


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        advice = " (the key is read from OPENAI_API_KEY)" if response.status == 401 else ""
        body = await response.content.read(MAX_QUOTED)
        raise ValueError(f"answered {response.status}{advice}: {body.decode(errors='replace')}")


def describe_failure(error: Exception, timeout_s: float) -> str:
    """As one line, with no credentials and nothing that could steer a terminal."""
    if type(error) is TimeoutError:
        return f"no whole answer within --timeout ({timeout_s:g} s)"
    text = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    printable = "".join(each if each.isprintable() else " " for each in hide_credentials(text)[:MAX_QUOTED])
    return " ".join(printable.split())
