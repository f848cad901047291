"""The engine's end of its links to frontends. Its own thread answers them, so that a long step does not look dead."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from splitserve.engine.inbox import Inbox, Lapsed
from splitserve.engine.router_socket import RouterSocket
from splitserve.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_TIMEOUT_S,
    Abort,
    EngineInfo,
    EngineStatus,
    FetchFrontend,
    Finish,
    FrontendBundle,
    Heartbeat,
    Hello,
    Message,
    Output,
    Outputs,
    ToEngine,
)

logger = logging.getLogger(__name__)

# Silence is counted in ticks and not read off a clock, so that an engine which was itself frozen blames no frontend.
TICK_S = HEARTBEAT_INTERVAL_S / 2
TICKS_TO_LAPSE = round(HEARTBEAT_TIMEOUT_S / TICK_S)
TICKS_TO_FORGET = 60 * TICKS_TO_LAPSE
FULL_INBOX_PAUSE_S = 0.01

UNDELIVERED = Finish(reason="error", status_code=503, message="the engine could not deliver this request's output")


@dataclass
class Frontend:
    num_silent_ticks: int = 0
    # The attempts whose outputs could not be sent, with the position of the first one lost. They are aborted, and
    # their frontend is told so as soon as it can be reached again.
    undelivered: dict[tuple[str, int], int] = field(default_factory=dict)


class Link:
    def __init__(
        self,
        router: RouterSocket,
        inbox: Inbox,
        info: EngineInfo,
        bundle: FrontendBundle,
        status: Callable[[], EngineStatus],
    ) -> None:
        self._router = router
        self._inbox = inbox
        self._info = info
        self._bundle_frame = msgspec.msgpack.encode(bundle)
        self._status = status
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._frontends: dict[bytes, Frontend] = {}
        self._lock = threading.Lock()  # for `_frontends` and their `undelivered`

    def start(self) -> None:
        threading.Thread(target=self._run, name="link", daemon=True).start()

    def send(self, identity: bytes, message: Message) -> bool:
        return self._router.send(identity, msgspec.msgpack.encode(message))

    def send_outputs(self, outputs_by_frontend: Mapping[bytes, list[Output]]) -> None:
        for identity, outputs in outputs_by_frontend.items():
            with self._lock:
                frontend = self._frontends.get(identity)
                # Nothing may follow a lost output, or the frontend would see a gap.
                if frontend and (frontend.undelivered or not self.send(identity, Outputs(outputs))):
                    self._give_up(identity, frontend, outputs)

    def _give_up(self, identity: bytes, frontend: Frontend, outputs: list[Output]) -> None:
        if not frontend.undelivered:
            logger.warning("Frontend %s is gone or does not read; aborting its requests", identity.hex())
        for output in outputs:
            if (output.rid, output.attempt) not in frontend.undelivered:
                frontend.undelivered[output.rid, output.attempt] = output.position
                self._inbox.put(identity, Abort(output.rid, output.attempt))

    def _run(self) -> None:
        next_tick_s = time.monotonic() + TICK_S
        while True:
            if self._inbox.is_full:
                time.sleep(FULL_INBOX_PAUSE_S)  # ZMQ's own queues fill next, and then the frontends wait
                continue
            if frames := self._router.receive(TICK_S):
                self._on_frames(*frames)
            if time.monotonic() >= next_tick_s:
                next_tick_s = time.monotonic() + TICK_S
                self._tick()

    def _on_frames(self, identity: bytes, *frames: bytes) -> None:
        try:
            (frame,) = frames
            message = self._decoder.decode(frame)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            logger.debug("Skipping a message of frontend %s: %r", identity.hex(), error)
            return
        self._hear_from(identity)
        match message:
            case Hello():
                self.send(identity, self._info)
            case Heartbeat():
                self.send(identity, self._status())
            case FetchFrontend():
                self._router.send(identity, self._bundle_frame)
            case _:
                self._inbox.put(identity, message, len(frame))

    def _hear_from(self, identity: bytes) -> None:
        with self._lock:
            frontend = self._frontends.setdefault(identity, Frontend())
            frontend.num_silent_ticks = 0
            notices = [
                Output(*attempt, position, [], UNDELIVERED) for attempt, position in frontend.undelivered.items()
            ]
            if notices and self.send(identity, Outputs(notices)):
                frontend.undelivered.clear()

    def _tick(self) -> None:
        with self._lock:
            for identity, frontend in list(self._frontends.items()):
                frontend.num_silent_ticks += 1
                if frontend.num_silent_ticks == TICKS_TO_LAPSE:
                    self._inbox.put(identity, Lapsed())
                elif frontend.num_silent_ticks == TICKS_TO_FORGET:
                    del self._frontends[identity]
