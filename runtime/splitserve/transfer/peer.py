"""The transfer seam over TCP: handoffs between engines, all on one thread beside the scheduler's."""

import asyncio
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from splitserve.protocol.messages import ModelInfo
from splitserve.scheduler.request import Direction, Request
from splitserve.scheduler.transfers import Ended, Lease, Ready, TransferEvent
from splitserve.transfer.bootstrap import BootstrapServer
from splitserve.transfer.budget import ConnectionBudget
from splitserve.transfer.figures import HandoffFigures
from splitserve.transfer.frames import HandoffError
from splitserve.transfer.handoff import Exchange, LocalEnd, receive, send

logger = logging.getLogger(__name__)


class PeerTransfers:
    """An engine with a bootstrap listener only sends, and one without only receives: no waits can form a cycle.

    The public methods are for the scheduler's thread, and the others run on this one's. `wake` announces an event.
    """

    def __init__(self, local: LocalEnd, listener: socket.socket | None, wake: Callable[[], None]) -> None:
        self.figures = HandoffFigures()
        self._local = local
        self._budget = ConnectionBudget.of_process()
        self._bootstrap = BootstrapServer(listener, local.secret, local.timeout_s, self._budget) if listener else None
        self._wake = wake
        self._events: deque[TransferEvent] = deque()
        self._open: dict[Request, tuple[Exchange, asyncio.Task[None]]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="transfers", daemon=True).start()

    def look_up(self, request: Request) -> Direction | None:
        if request.handoff is None:
            return None
        on_ready = partial(self._post, Ready(request))
        token_bytes = request.namespace + request.token_ids.tobytes()
        exchange = Exchange(request.handoff, token_bytes, len(request.token_ids), request.record_bytes, on_ready)
        self._loop.call_soon_threadsafe(self._begin, request, exchange, self._local)
        return Direction.STORE if request.handoff.side == "send" else Direction.LOAD

    def load(self, request: Request, lease: Lease) -> None:
        self._loop.call_soon_threadsafe(self._lend, request, lease)

    def store(self, request: Request, lease: Lease) -> None:
        self._loop.call_soon_threadsafe(self._lend, request, lease)

    def cancel(self, request: Request, reason: str) -> None:
        self._loop.call_soon_threadsafe(self._cancel, request, reason)

    def switch_model(self, model: ModelInfo) -> None:
        """End the handoffs that were agreed for other weights."""
        if model.kv_fingerprint != self._local.model.kv_fingerprint:
            self._loop.call_soon_threadsafe(self._cancel_all, "the engine has changed its weights")
        self._local = replace(self._local, model=model)

    def poll(self) -> Sequence[TransferEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def _run(self) -> None:
        if self._bootstrap is None:
            self._loop.run_forever()
        else:
            self._loop.run_until_complete(self._bootstrap.serve())

    def _post(self, event: TransferEvent) -> None:
        self._events.append(event)
        self._wake()

    def _begin(self, request: Request, exchange: Exchange, local: LocalEnd) -> None:
        task = self._loop.create_task(self._hand_off(exchange, local))
        self._open[request] = exchange, task
        self.figures.on_begin(exchange)
        # A callback, because a task that is cancelled before its first turn runs none of its own code.
        task.add_done_callback(partial(self._end, request))

    async def _hand_off(self, exchange: Exchange, local: LocalEnd) -> None:
        if exchange.handoff.side == "send" and self._bootstrap is not None:
            await send(exchange, local, self._bootstrap)
        elif exchange.handoff.side == "receive" and self._bootstrap is None:
            async with self._budget.lend(local.timeout_s):
                await receive(exchange, local)
        else:
            raise HandoffError(f"this engine cannot {exchange.handoff.side}: prefill engines send, and others receive")

    def _lend(self, request: Request, lease: Lease) -> None:
        if request in self._open:
            exchange, _ = self._open[request]
            exchange.leases.put_nowait(lease)
            self.figures.on_lease(exchange, lease)

    def _cancel(self, request: Request, reason: str) -> None:
        if request in self._open:
            _, task = self._open[request]
            task.cancel(reason)

    def _cancel_all(self, reason: str) -> None:
        for request in self._open:
            self._cancel(request, reason)

    def _end(self, request: Request, task: asyncio.Task[None]) -> None:
        exchange, _ = self._open.pop(request)
        error = None
        try:
            task.result()
        except (HandoffError, asyncio.CancelledError) as cause:
            error = str(cause)
        except Exception as cause:
            logger.exception("The handoff of request %r failed unexpectedly", request.rid)
            error = repr(cause)
        self.figures.on_end(exchange, has_failed=error is not None, was_aborted=request.is_finished)
        self._post(Ended(request, "peer", error, exchange.num_loaded_tokens, exchange.next_token_id, exchange.record))
