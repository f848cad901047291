"""Counts an engine's handoffs by stage, and times those that it sends."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from splitserve.protocol.status import HandoffQueues, HandoffStatus
from splitserve.protocol.tally import Tally
from splitserve.transfer.exchange import Exchange
from splitserve.transfer.windows import Windows

LATENCY_BOUNDS_MS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)
SPEED_BOUNDS_GB_S = (0.1, 0.5, 1, 5, 10, 25, 50, 100, 200, 400)


@dataclass(frozen=True)
class _Tail:
    """The part of a transfer that no computing hides. It begins when the prompt's last step is done."""

    began_at: float
    num_bytes_before: int


class HandoffFigures:
    """Any thread may call `status`. The rest is for the transfer thread."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._last_failure = ""
        self._waiting: set[Exchange] = set()
        self._moving: dict[Exchange, _Tail | None] = {}
        self._num_never_paired = 0
        self._received_bytes: Counter[str] = Counter()
        self._latency_ms, self._speed_gb_s = Tally(LATENCY_BOUNDS_MS), Tally(SPEED_BOUNDS_GB_S)

    def on_begin(self, exchange: Exchange) -> None:
        self._waiting.add(exchange)

    def on_lease(self, exchange: Exchange) -> None:
        self._waiting.discard(exchange)
        self._moving[exchange] = _Tail(time.monotonic(), exchange.num_sent_bytes) if exchange.has_all_pages else None

    def on_end(self, exchange: Exchange, error: str | None, *, was_aborted: bool) -> None:
        self._waiting.discard(exchange)
        tail = self._moving.pop(exchange, None)
        self._received_bytes.update(exchange.received_bytes)
        if error is not None:
            self._last_failure = self._last_failure if was_aborted else error
            self._num_never_paired += not (exchange.is_paired or was_aborted)
        elif tail is not None:
            elapsed_s = max(time.monotonic() - tail.began_at, 1e-6)
            self._latency_ms.add(1000 * elapsed_s)
            self._speed_gb_s.add((exchange.num_sent_bytes - tail.num_bytes_before) / 1e9 / elapsed_s)

    def status(self) -> HandoffStatus:
        return HandoffStatus(
            sending=self._queues("send"),
            receiving=self._queues("receive"),
            received_bytes=dict(self._received_bytes),
            num_never_paired=self._num_never_paired,
            latency_ms=self._latency_ms.snapshot(),
            speed_gb_s=self._speed_gb_s.snapshot(),
            last_failure=self._last_failure,
            fallback=self._windows.fallback,
        )

    def _queues(self, side: Literal["send", "receive"]) -> HandoffQueues:
        # From copies, as the transfer thread may change them meanwhile.
        waiting, moving = ([each.handoff.side for each in list(stage)] for stage in (self._waiting, self._moving))
        return HandoffQueues(num_waiting=waiting.count(side), num_moving=moving.count(side))
