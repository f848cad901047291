"""A conversation with one run of one engine.

Whatever goes wrong closes the link for good and ends each of its attempts with a 503. So a dead engine, a frozen one,
a restarted one and one that has forgotten us all look the same to a request: it resumes.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from splitserve.protocol.calls import EngineCall, WatchPrefixes
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_TIMEOUT_S,
    PROTOCOL_VERSION,
    Abort,
    AbortOrder,
    AboutAttempt,
    CallResult,
    FetchFrontend,
    Finish,
    FrontendBundle,
    Heartbeat,
    Hello,
    Notice,
    Output,
    Outputs,
    PrefixChanges,
    Present,
    RollCall,
    StopTurn,
    Submit,
    SubmitBatch,
    ToEngine,
    ToFrontend,
)
from splitserve.protocol.status import EngineStatus
from splitserve.routing.answers import EngineAnswer, OpenCalls
from splitserve.routing.cached_prefixes import CachedPrefixes
from splitserve.routing.channel import Channel

# Silence is counted in heartbeats and not read off a clock, so that a frontend which was itself busy blames no engine.
QUIET_BEATS = 2  # after which new requests avoid it
FROZEN_BEATS = 7
FETCH_TIMEOUT_S = 60.0
MAX_BATCH_BYTES = 2**24  # with one more request of the largest size, a message still fits an engine's frame
MAX_BATCH_TOKENS = 2**15  # several steps' worth, so that an engine starts on one message while we pack the next
MAX_FORMER_FINGERPRINTS = 4096

Result = TypeVar("Result")
Receiver = Callable[[Output], None]
News = Notice | EngineInfo | EngineStatus  # a status only when the engine has got stuck, or free again


class LinkError(Exception):
    """An engine cannot be reached, or does not answer."""


async def greet(channel: Channel) -> EngineInfo:
    """Ask who is at the other end. Unless an engine answers, the channel is closed."""
    replies: asyncio.Queue[ToFrontend | str] = asyncio.Queue()
    channel.listen(on_message=replies.put_nowait, on_end=replies.put_nowait)
    channel.send(Hello(PROTOCOL_VERSION))
    try:
        async with asyncio.timeout(HEARTBEAT_TIMEOUT_S):
            reply = await replies.get()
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
        host: str | None,
        bootstrap_port: int | None,
        on_closed: Callable[[str], None],
        on_news: "Callable[[EngineLink, News], None]",
        revision: str,
    ) -> None:
        self.revision = revision  # of its worker's pod
        self.info = info  # when an output is delivered, this names the weights that computed it
        self._former_fingerprints: deque[str] = deque(maxlen=MAX_FORMER_FINGERPRINTS)  # before live updates
        self.max_tokens = min(info.model.context_length, info.max_total_num_tokens)  # of a prompt and its answer
        self._host = host
        self._bootstrap_port = bootstrap_port  # overrides the engine's own
        self.num_prefill_tokens = 0  # that it has yet to compute for our requests, as far as we can tell
        self.status = EngineStatus(engine_id=info.engine_id)
        self.prefixes = CachedPrefixes()
        self.is_open = True
        self._channel = channel
        self._on_closed = on_closed
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._receivers: dict[tuple[str, int], Receiver] = {}
        self._prefill_tokens: dict[tuple[str, int], int] = {}  # of those that have had no output
        self._untried: dict[tuple[str, int], Submit] = {}  # kept until the engine shows that it is alive
        self._unsent: list[Submit] = []
        self._num_unsent_tokens = self._num_unsent_bytes = 0
        self._fetches: dict[object, list[asyncio.Future[Any]]] = {}
        self._open_calls = OpenCalls(self)
        self._peak_own_load = self._foreign_load = 0
        self._num_silent_beats = 0
        self._beat_at = self._loop.time()
        self._next_beat: asyncio.Handle = self._loop.call_soon(self._beat)
        channel.listen(on_message=self._handle, on_end=self.close)
        channel.send(Hello(PROTOCOL_VERSION))  # the weights may have changed since the greeting, with nobody listening
        self.call(WatchPrefixes())

    @property
    def name(self) -> str:
        return f"{self.info.role} rank {self.info.dp_rank}"

    @property
    def load(self) -> int:
        """Requests on this engine: ours as of now, and other frontends' as of the last heartbeat."""
        return len(self._receivers) + self._foreign_load

    @property
    def is_quiet(self) -> bool:
        """It may be frozen, though it is too early to give up on it."""
        return self._num_silent_beats > QUIET_BEATS

    @property
    def bootstrap(self) -> tuple[str, int] | None:
        """Where decode engines fetch the KV of prompts."""
        return self.move_address if self.info.bootstrap_port is not None else None

    @property
    def move_address(self) -> tuple[str, int] | None:
        """Where the successors of its requests fetch their KV."""
        port = (
            self.info.move_port
            if self.info.bootstrap_port is None
            else self._bootstrap_port or self.info.bootstrap_port
        )
        return None if self._host is None or port is None else (self._host, port)

    def has_tried(self, rid: str, attempt: int) -> bool:
        """False for an attempt that never reached the engine, and so cannot be what broke it."""
        return (rid, attempt) not in self._untried

    def serves(self, model_fingerprint: str) -> bool:
        """Whether a request that was made for this model can begin here, perhaps on weights that have replaced it."""
        return model_fingerprint == self.info.model.model_fingerprint or model_fingerprint in self._former_fingerprints

    def submit(self, submit: Submit, receiver: Receiver, num_prefill_tokens: int = 0) -> None:
        """Submits of one turn of the loop leave as one message, so that they can share their first step.

        A later attempt first waits for a heartbeat, since engines often die together, as those of one node do.
        """
        key = (submit.rid, submit.attempt)
        self._receivers[key] = receiver
        self._peak_own_load = max(self._peak_own_load, len(self._receivers))
        self._prefill_tokens[key] = num_prefill_tokens
        self.num_prefill_tokens += num_prefill_tokens
        if not submit.attempt:
            self._enqueue(submit)
            return
        if not self._untried:
            self._channel.send(Heartbeat())
        self._untried[key] = submit

    def abort(self, rid: str, attempt: int) -> None:
        """End an attempt, if it is still going. Its receiver hears no more."""
        self.num_prefill_tokens -= self._prefill_tokens.pop((rid, attempt), 0)
        if self._receivers.pop((rid, attempt), None) and not self._untried.pop((rid, attempt), None):
            self.send(Abort(rid, attempt))

    def send(self, message: ToEngine) -> None:
        if isinstance(message, AboutAttempt) and (submit := self._untried.pop((message.rid, message.attempt), None)):
            self._enqueue(submit)
        self._send_submits()  # the message may be about one of them
        self._channel.send(message)

    async def fetch_bundle(self) -> FrontendBundle:
        bundle: FrontendBundle = await self._fetch(FetchFrontend(), FrontendBundle)
        return bundle

    async def fetch_status(self, timeout_s: float = FETCH_TIMEOUT_S) -> EngineStatus:
        status: EngineStatus = await self._fetch(Heartbeat(), EngineStatus, timeout_s)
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
        self.fail_attempts(f"lost the engine: {reason}")

    def fail_attempts(self, message: str) -> None:
        """End each with a 503, so that it resumes elsewhere."""
        finish = Finish(reason="error", status_code=503, message=message)
        for key in list(self._receivers):
            if key not in self._untried:
                self.send(Abort(*key))
            self._deliver([Output(*key, 0, [], finish)])
        self._untried.clear()

    def _enqueue(self, submit: Submit) -> None:
        if not self._unsent:
            self._loop.call_soon(self._send_submits)
        self._unsent.append(submit)
        self._num_unsent_tokens += len(submit.request.prompt_ids) + len(submit.request.output_ids)
        self._num_unsent_bytes += submit.request.count_extra_bytes()
        if self._num_unsent_tokens >= MAX_BATCH_TOKENS or self._num_unsent_bytes >= MAX_BATCH_BYTES:
            self._send_submits()

    def _send_submits(self) -> None:
        if self._unsent:
            self._channel.send(SubmitBatch(self._unsent))
            self._unsent, self._num_unsent_tokens, self._num_unsent_bytes = [], 0, 0

    def _handle(self, message: ToFrontend) -> None:
        self._num_silent_beats = 0
        match message:
            case Outputs():
                self._deliver(message.outputs)
            case PrefixChanges():
                self.prefixes.apply(message)
            case EngineStatus():
                self._note_status(message)
                self._reply(EngineStatus, message)
            case FrontendBundle():
                self._reply(FrontendBundle, message)
            case CallResult():
                self._open_calls.finish(message)
            case RollCall():
                self._release_untried()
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
            if key in self._prefill_tokens:
                self.num_prefill_tokens -= self._prefill_tokens.pop(key)
            if receiver is not None:
                receiver(output)

    def _note_status(self, status: EngineStatus) -> None:
        was_stuck, self.status = self.status.is_stuck, status
        if status.is_stuck != was_stuck:
            self._on_news(self, status)
        # The status may predate the end of some of our requests. Taking off our peak never counts those as foreign.
        self._foreign_load = max(0, status.num_running + status.num_queued - self._peak_own_load)
        self._peak_own_load = len(self._receivers)
        self._release_untried()

    def _release_untried(self) -> None:
        untried, self._untried = self._untried, {}
        for submit in untried.values():
            self._enqueue(submit)

    def _beat(self) -> None:
        now = self._loop.time()
        if now - self._beat_at > HEARTBEAT_TIMEOUT_S - HEARTBEAT_INTERVAL_S:
            self.close("this process stood still for so long that the engine may have dropped its requests")
        elif self._num_silent_beats == FROZEN_BEATS:
            self.close(f"it was silent for {FROZEN_BEATS * HEARTBEAT_INTERVAL_S:g} s")
        else:
            self._num_silent_beats += 1
            self._beat_at = now
            self.send(Heartbeat())
            self._next_beat = self._loop.call_later(HEARTBEAT_INTERVAL_S, self._beat)

    async def _fetch(self, message: ToEngine, reply_key: object, timeout_s: float = FETCH_TIMEOUT_S) -> Any:
        reply = None
        if self.is_open:
            future = self._loop.create_future()
            self._fetches.setdefault(reply_key, []).append(future)
            self.send(message)
            await asyncio.wait([future], timeout=timeout_s)
            reply = future.result() if future.done() else None
        if reply is None:
            raise LinkError(f"{self._channel.endpoint}: no answer to {type(message).__name__}")
        return reply

    def _reply(self, key: object, message: ToFrontend | None) -> None:
        for future in self._fetches.pop(key, ()):
            future.set_result(message)
