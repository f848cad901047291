"""The engine's end of its links to frontends. Its own thread answers them, so that a long step does not look dead."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from splitserve.engine.inbox import Inbox, Lapsed
from splitserve.engine.router_socket import RouterSocket
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_TIMEOUT_S,
    Abort,
    CallRequest,
    FetchFrontend,
    Finish,
    FrontendBundle,
    Heartbeat,
    Hello,
    Output,
    Outputs,
    Present,
    ToEngine,
)
from splitserve.protocol.status import EngineStatus
from splitserve.protocol.values import Message

logger = logging.getLogger(__name__)

# Silence is counted in ticks and not read off a clock, so that an engine which was itself frozen blames no frontend.
TICK_S = HEARTBEAT_INTERVAL_S / 2
TICKS_TO_LAPSE = round(HEARTBEAT_TIMEOUT_S / TICK_S)
TICKS_TO_FORGET = 60 * TICKS_TO_LAPSE
FULL_INBOX_PAUSE_S = 0.01

UNDELIVERED = Finish(reason="error", status_code=503, message="the engine could not deliver this request's output")

CallTaker = Callable[[bytes, CallRequest | Present], None]


@dataclass
class Frontend:
    num_silent_ticks: int = 0
    lacks_info: bool = False  # it has not been told of new weights, and would take their outputs for the old ones'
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
        self.info = info
        self._bundle_frame = msgspec.msgpack.encode(bundle)
        self._status = status
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._frontends: dict[bytes, Frontend] = {}
        self._lock = threading.Lock()  # for `info`, `_frontends` and their state

    def start(self, desk: CallTaker) -> None:
        threading.Thread(target=self._run, args=(desk,), name="link", daemon=True).start()

    def live_frontends(self) -> list[bytes]:
        with self._lock:
            return [identity for identity, each in self._frontends.items() if each.num_silent_ticks < TICKS_TO_LAPSE]

    def publish(self, **changes: Any) -> None:
        """Change fields of `info`, and tell every frontend."""
        with self._lock:
            self.info = info = replace(self.info, **changes)
            for identity, frontend in self._frontends.items():
                frontend.lacks_info = not self.send(identity, info)

    def send(self, identity: bytes, message: Message) -> bool:
        return self._router.send(identity, msgspec.msgpack.encode(message))

    def send_outputs(self, outputs_by_frontend: Mapping[bytes, list[Output]]) -> None:
        for identity, outputs in outputs_by_frontend.items():
            with self._lock:
                frontend = self._frontends.get(identity)
                # Nothing may follow a lost output, or the frontend would see a gap.
                if frontend and (
                    frontend.undelivered or frontend.lacks_info or not self.send(identity, Outputs(outputs))
                ):
                    self._give_up(identity, frontend, outputs)

    def _give_up(self, identity: bytes, frontend: Frontend, outputs: list[Output]) -> None:
        if not frontend.undelivered:
            logger.warning("Frontend %s is gone or does not read; aborting its requests", identity.hex())
        for output in outputs:
            if (output.rid, output.attempt) not in frontend.undelivered:
                frontend.undelivered[output.rid, output.attempt] = output.position
                self._inbox.put(identity, Abort(output.rid, output.attempt))

    def _run(self, desk: CallTaker) -> None:
        next_tick_s = time.monotonic() + TICK_S
        while True:
            if is_full := self._inbox.is_full:
                time.sleep(FULL_INBOX_PAUSE_S)  # ZMQ's own queues fill next, and then the frontends wait
            elif frames := self._router.receive(TICK_S):
                self._on_frames(desk, *frames)
            if time.monotonic() >= next_tick_s:
                next_tick_s = time.monotonic() + TICK_S
                if is_full:
                    self._show_life()
                else:
                    self._tick()

    def _show_life(self) -> None:
        """Heartbeats wait unread behind the other messages, and that must not look like a freeze on either side."""
        for identity in self.live_frontends():
            self.send(identity, self._status())

    def _on_frames(self, desk: CallTaker, identity: bytes, *frames: bytes) -> None:
        try:
            (frame,) = frames
            message = self._decoder.decode(frame)
        except (ValueError, *UNREADABLE) as error:
            logger.debug("Skipping a message of frontend %s: %r", identity.hex(), error)
            return
        self._hear_from(identity)
        match message:
            case Hello():
                with self._lock:
                    self.send(identity, self.info)
            case Heartbeat():
                self.send(identity, self._status())
            case FetchFrontend():
                self._router.send(identity, self._bundle_frame)
            case CallRequest() | Present():
                desk(identity, message)
            case _:
                self._inbox.put(identity, message, len(frame))

    def _hear_from(self, identity: bytes) -> None:
        with self._lock:
            frontend = self._frontends.setdefault(identity, Frontend())
            frontend.num_silent_ticks = 0
            if frontend.lacks_info:
                frontend.lacks_info = not self.send(identity, self.info)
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
