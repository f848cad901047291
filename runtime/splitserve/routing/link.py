"""A conversation with one run of one engine.

Whatever goes wrong closes the link for good and ends each of its attempts with a 503. So a dead engine, a frozen one,
a restarted one and one that has forgotten us all look the same to a request: it resumes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from splitserve.protocol.calls import EngineCall
from splitserve.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_TIMEOUT_S,
    PROTOCOL_VERSION,
    Abort,
    AbortOrder,
    CallResult,
    EngineInfo,
    EngineStatus,
    FetchFrontend,
    Finish,
    FrontendBundle,
    Heartbeat,
    Hello,
    Notice,
    Output,
    Outputs,
    Present,
    RollCall,
    StopTurn,
    Submit,
    SubmitBatch,
    ToEngine,
    ToFrontend,
)
from splitserve.routing.answers import EngineAnswer, OpenCalls
from splitserve.routing.channel import Channel

FETCH_TIMEOUT_S = 60.0
MAX_BATCH_BYTES = 2**24  # with one more request of the largest size, a message still fits an engine's frame
MAX_BATCH_TOKENS = 2**15  # several steps' worth, so that an engine starts on one message while we pack the next
MAX_FORMER_FINGERPRINTS = 4096

Result = TypeVar("Result")
Receiver = Callable[[Output], None]


class LinkError(Exception):
    """An engine cannot be reached, or does not answer."""


async def greet(channel: Channel) -> EngineInfo:
    """Ask who is at the other end. Unless an engine answers, the channel is closed."""
    replies: asyncio.Queue[ToFrontend | str] = asyncio.Queue()
    channel.listen(on_message=replies.put_nowait, on_end=replies.put_nowait)
    channel.send(Hello(PROTOCOL_VERSION))
    try:
        reply = await asyncio.wait_for(replies.get(), HEARTBEAT_TIMEOUT_S)
    except TimeoutError:
        reply = f"no answer in {HEARTBEAT_TIMEOUT_S:g} s"
    except asyncio.CancelledError:
        channel.close()
        raise
    if not isinstance(reply, EngineInfo):
        channel.close()
        raise LinkError(f"{channel.endpoint}: {reply if isinstance(reply, str) else 'not an engine'}")
    return reply


class EngineLink:
    def __init__(
        self,
        channel: Channel,
        info: EngineInfo,
        bootstrap: tuple[str, int] | None,
        on_closed: Callable[[str], None],
        on_news: "Callable[[EngineLink, Notice | EngineInfo], None]",
    ) -> None:
        self.info = info  # when an output is delivered, this names the weights that computed it
        self._former_fingerprints: deque[str] = deque(maxlen=MAX_FORMER_FINGERPRINTS)  # before live updates
        self.bootstrap = bootstrap  # where decode engines fetch this engine's KV
        self.status = EngineStatus(engine_id=info.engine_id)
        self.is_open = True
        self._channel = channel
        self._on_closed = on_closed
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._receivers: dict[tuple[str, int], Receiver] = {}
        self._unsent: list[Submit] = []
        self._num_unsent_tokens = self._num_unsent_bytes = 0
        self._fetches: dict[object, list[asyncio.Future[Any]]] = {}
        self._open_calls = OpenCalls(self)
        self._peak_own_load = self._foreign_load = 0
        self._heard_at = self._beat_at = time.monotonic()
        self._next_beat: asyncio.Handle = self._loop.call_soon(self._beat)
        channel.listen(on_message=self._handle, on_end=self.close)
        channel.send(Hello(PROTOCOL_VERSION))  # the weights may have changed since the greeting, with nobody listening

    @property
    def name(self) -> str:
        return f"{self.info.role} rank {self.info.dp_rank}"

    @property
    def load(self) -> int:
        """Requests on this engine: ours as of now, and other frontends' as of the last heartbeat."""
        return len(self._receivers) + self._foreign_load

    def serves(self, model_fingerprint: str) -> bool:
        """Whether a request that was made for this model can begin here, perhaps on weights that have replaced it."""
        return model_fingerprint == self.info.model.model_fingerprint or model_fingerprint in self._former_fingerprints

    def submit(self, submit: Submit, receiver: Receiver) -> None:
        """Submits of one turn of the loop leave as one message, so that they can share their first step."""
        self._receivers[submit.rid, submit.attempt] = receiver
        self._peak_own_load = max(self._peak_own_load, len(self._receivers))
        if not self._unsent:
            self._loop.call_soon(self._send_submits)
        self._unsent.append(submit)
        self._num_unsent_tokens += len(submit.request.prompt_ids) + len(submit.request.output_ids)
        self._num_unsent_bytes += submit.request.count_extra_bytes()
        if self._num_unsent_tokens >= MAX_BATCH_TOKENS or self._num_unsent_bytes >= MAX_BATCH_BYTES:
            self._send_submits()

    def abort(self, rid: str, attempt: int) -> None:
        """End an attempt, if it is still going. Its receiver hears no more."""
        if self._receivers.pop((rid, attempt), None):
            self.send(Abort(rid, attempt))

    def send(self, message: ToEngine) -> None:
        self._send_submits()  # the message may be about one of them
        self._channel.send(message)

    async def fetch_bundle(self) -> FrontendBundle:
        bundle: FrontendBundle = await self._fetch(FetchFrontend(), FrontendBundle)
        return bundle

    async def fetch_status(self) -> EngineStatus:
        status: EngineStatus = await self._fetch(Heartbeat(), EngineStatus)
        return status

    def call(self, call: EngineCall[Result]) -> asyncio.Future[EngineAnswer[Result]]:
        """The call is sent at once, whether or not its answer is awaited."""
        return self._open_calls.begin(call)

    def close(self, reason: str) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._next_beat.cancel()
        self._channel.close()
        self._on_closed(reason)
        for key in list(self._fetches):
            self._reply(key, None)
        self._open_calls.fail_all(f"lost the engine: {reason}")
        finish = Finish(reason="error", status_code=503, message=f"lost the engine: {reason}")
        self._deliver([Output(rid, attempt, 0, [], finish) for rid, attempt in self._receivers])

    def _send_submits(self) -> None:
        if self._unsent:
            self._channel.send(SubmitBatch(self._unsent))
            self._unsent, self._num_unsent_tokens, self._num_unsent_bytes = [], 0, 0

    def _handle(self, message: ToFrontend) -> None:
        self._heard_at = time.monotonic()
        match message:
            case Outputs():
                self._deliver(message.outputs)
            case EngineStatus():
                self._note_status(message)
                self._reply(EngineStatus, message)
            case FrontendBundle():
                self._reply(FrontendBundle, message)
            case CallResult():
                self._open_calls.finish(message)
            case RollCall():
                self.send(Present(message.number))
            case AbortOrder() | StopTurn():
                self._on_news(self, message)
            case EngineInfo() if message != self.info:
                self._former_fingerprints.append(self.info.model.model_fingerprint)
                self.info = message
                self._on_news(self, message)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            key = (output.rid, output.attempt)
            receiver = self._receivers.get(key) if output.finish is None else self._receivers.pop(key, None)
            if receiver is not None:
                receiver(output)

    def _note_status(self, status: EngineStatus) -> None:
        self.status = status
        # The status may predate the end of some of our requests. Taking off our peak never counts those as foreign.
        self._foreign_load = max(0, status.num_running + status.num_queued - self._peak_own_load)
        self._peak_own_load = len(self._receivers)

    def _beat(self) -> None:
        now = time.monotonic()
        if now - self._beat_at > HEARTBEAT_TIMEOUT_S - HEARTBEAT_INTERVAL_S:
            self.close("this process stood still for so long that the engine may have dropped its requests")
        elif now - self._heard_at > HEARTBEAT_TIMEOUT_S:
            self.close(f"it was silent for {HEARTBEAT_TIMEOUT_S:g} s")
        else:
            self._beat_at = now
            self.send(Heartbeat())
            self._next_beat = self._loop.call_later(HEARTBEAT_INTERVAL_S, self._beat)

    async def _fetch(self, message: ToEngine, reply_key: object) -> Any:
        reply = None
        if self.is_open:
            future = self._loop.create_future()
            self._fetches.setdefault(reply_key, []).append(future)
            self.send(message)
            await asyncio.wait([future], timeout=FETCH_TIMEOUT_S)
            reply = future.result() if future.done() else None
        if reply is None:
            raise LinkError(f"{self._channel.endpoint}: no answer to {type(message).__name__}")
        return reply

    def _reply(self, key: object, message: ToFrontend | None) -> None:
        for future in self._fetches.pop(key, ()):
            future.set_result(message)
