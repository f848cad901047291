"""The transfer seam between engines: handoffs and moves, all on one thread beside the scheduler's."""

import asyncio
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import xxhash

from splitserve.options import Role
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.prefixes import key_ids_of
from splitserve.protocol.requests import Handoff
from splitserve.scheduler.request import Direction, Request
from splitserve.scheduler.transfers import Ended, Lease, Ready, TransferEvent
from splitserve.transfer.bootstrap import BootstrapServer, Siblings
from splitserve.transfer.budget import ConnectionBudget
from splitserve.transfer.exchange import Exchange, LocalEnd
from splitserve.transfer.figures import HandoffFigures
from splitserve.transfer.frames import HandoffError
from splitserve.transfer.receiving import receive
from splitserve.transfer.sending import send

logger = logging.getLogger(__name__)


class PeerTransfers:
    """Only prefill engines hand prompts off, and only the others receive them. A move goes from any engine to any
    other, but its sender waits for nothing. So no waits can form a cycle.

    The public methods are for the scheduler's thread, and the others run on this one's. `wake` announces an event.
    """

    def __init__(
        self,
        local: LocalEnd,
        role: Role,
        listener: socket.socket | None,
        wake: Callable[[], None],
        siblings: Siblings | None = None,
    ) -> None:
        self.figures = HandoffFigures(local.windows)
        self._prompt_side = "send" if role == "prefill" else "receive"
        self._local = local
        self._budget = ConnectionBudget.of_process()
        self._bootstrap = None
        if listener is not None:
            self._bootstrap = BootstrapServer(
                listener, local.secret, local.timeout_s, self._budget, siblings or Siblings()
            )
        self._wake = wake
        self._events: deque[TransferEvent] = deque()
        self._open: dict[Request, tuple[Exchange, asyncio.Task[None]]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="transfers", daemon=True).start()

    def look_up(self, request: Request) -> Direction | None:
        if request.handoff is None:
            return None
        self._start(request, request.handoff, len(request.token_ids))
        return Direction.STORE if request.handoff.side == "send" else Direction.LOAD

    def offer(self, request: Request, room: int, num_tokens: int) -> None:
        self._start(request, Handoff(side="send", room=room, is_move=True), num_tokens)

    def decline(self, room: int) -> None:
        if self._bootstrap is not None:
            self._loop.call_soon_threadsafe(self._bootstrap.decline, room, "the request has no KV to move")

    def load(self, request: Request, lease: Lease) -> None:
        self._loop.call_soon_threadsafe(self._lend, request, lease)

    def store(self, request: Request, lease: Lease) -> None:
        # A request that moves goes on stepping, and waking this thread for each would slow the whole batch.
        if not ((opened := self._open.get(request)) and opened[0].has_all_pages):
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

    def _start(self, request: Request, handoff: Handoff, num_tokens: int) -> None:
        key_ids = key_ids_of(request.token_ids[:num_tokens], request.pictures)
        tokens_digest = xxhash.xxh3_128_digest(request.namespace + key_ids.tobytes())
        if handoff.is_move:  # the sender still writes to the page after those
            num_tokens -= num_tokens % self._local.copier.page_size
        on_ready = partial(self._post, Ready(request))
        exchange = Exchange(handoff, tokens_digest, num_tokens, request.record_bytes, on_ready)
        self._loop.call_soon_threadsafe(self._begin, request, exchange, self._local)

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        await asyncio.gather(
            self._local.windows.close_unused(), *([self._bootstrap.serve()] if self._bootstrap else [])
        )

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
        side = exchange.handoff.side
        if side != self._prompt_side and not exchange.handoff.is_move:
            raise HandoffError(f"this engine cannot {side}: prefill engines send, and others receive")
        if side == "receive":
            async with self._budget.lend(local.timeout_s):
                await receive(exchange, local)
        elif self._bootstrap is None:
            raise HandoffError("this engine has no port for peers")
        else:
            await send(exchange, local, self._bootstrap)

    def _lend(self, request: Request, lease: Lease) -> None:
        if request in self._open:
            exchange, _ = self._open[request]
            exchange.lend(lease)
            self.figures.on_lease(exchange)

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
            rid = request.client_rid
            logger.exception("The handoff of request %r failed unexpectedly", rid, extra={"rid": rid})
            error = repr(cause)
        self.figures.on_end(exchange, error, was_aborted=request.is_finished)
        self._post(Ended(request, "peer", error, exchange.num_loaded_tokens, exchange.next_token_id, exchange.record))
