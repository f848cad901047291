"""Where an engine answers calls. A feature registers a handler for each of its calls, and the loop knows none of them.

Handlers are coroutines on the desk's own thread, so they may wait, and a long step delays only those that need the
loop. Whatever changes the scheduler or touches the device goes through `on_loop`.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import msgspec

from splitserve.engine.inbox import Errand, Inbox
from splitserve.engine.link import Link
from splitserve.errors import StartupError
from splitserve.protocol.calls import EngineCall, RefusedError, RelayAbort
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.messages import CallRequest, CallResult, Present, RollCall
from splitserve.protocol.values import Message

logger = logging.getLogger(__name__)

MAX_OPEN_CALLS = 65536
ROLL_CALL_TIMEOUT_S = 5.0
ROLL_CALL_INTERVAL_S = 0.25
POLL_INTERVAL_S = 0.02

Result = TypeVar("Result")
AnyCall = TypeVar("AnyCall", bound=EngineCall[Any])
Handler = Callable[[AnyCall, bytes], Awaitable[object]]  # takes the call, and the identity of its frontend


@contextlib.contextmanager
def as_refusal() -> Iterator[None]:
    """A mistake that would have stopped the engine's start only refuses a call."""
    try:
        yield
    except StartupError as error:
        raise RefusedError(str(error)) from None


class Desk:
    def __init__(self, link: Link, inbox: Inbox) -> None:
        self._link = link
        self._inbox = inbox
        self._loop = asyncio.new_event_loop()
        self._handlers: dict[str, tuple[type[EngineCall[Any]], Handler[Any]]] = {}
        self._open_calls: set[asyncio.Task[None]] = set()
        self._roll_numbers = itertools.count()
        self._absent: dict[int, asyncio.Event] = {}  # by the number of a roll call
        self.handle(RelayAbort, self._relay_abort)

    def handle(self, call_type: type[AnyCall], handler: Handler[AnyCall]) -> None:
        self._handlers[call_type.__name__] = call_type, handler

    def start(self) -> None:
        threading.Thread(target=self._loop.run_forever, name="desk", daemon=True).start()

    def receive(self, frontend: bytes, message: CallRequest | Present) -> None:
        """Called on the link's thread. Handlers begin in the order in which their calls came."""
        self._loop.call_soon_threadsafe(self._dispatch, frontend, message)

    async def on_loop(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the loop's thread, between two of its turns. Any error but a refusal ends the engine."""
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except RefusedError as refusal:
                    outcome.set_exception(refusal)

        self._inbox.put(b"", Errand(run))
        return await asyncio.wrap_future(outcome)

    async def until(self, attempt: Callable[[], bool]) -> None:
        """Repeat `attempt` on the loop's thread until it succeeds, or the deadline of the call ends the wait."""
        while not await self.on_loop(attempt):  # noqa: ASYNC110 (an event would cost every step something)
            await asyncio.sleep(POLL_INTERVAL_S)

    async def tell(self, frontends: Iterable[bytes], message: Message) -> None:
        """Returns when each of them has acted on `message`, or seems to be frozen."""
        await self.roll_call([frontend for frontend in frontends if self._link.send(frontend, message)])

    async def roll_call(self, frontends: Iterable[bytes]) -> None:
        """Returns when each of them has acted on all that was sent to it, or seems to be frozen."""
        await asyncio.gather(*map(self._call_out, frontends))

    async def _call_out(self, frontend: bytes) -> None:
        number = next(self._roll_numbers)
        self._absent[number] = asyncio.Event()
        try:
            # It is repeated, since only a failed send shows that the frontend has gone meanwhile.
            for _ in range(round(ROLL_CALL_TIMEOUT_S / ROLL_CALL_INTERVAL_S)):
                if self._absent[number].is_set() or not self._link.send(frontend, RollCall(number)):
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ROLL_CALL_INTERVAL_S):
                        await self._absent[number].wait()
        finally:
            del self._absent[number]

    async def _relay_abort(self, call: RelayAbort, frontend: bytes) -> None:
        await self.tell(self._link.live_frontends(), call.order)

    def _dispatch(self, frontend: bytes, message: CallRequest | Present) -> None:
        if isinstance(message, Present):
            if message.number in self._absent:
                self._absent[message.number].set()
        elif len(self._open_calls) >= MAX_OPEN_CALLS:
            problem = f"the engine has {MAX_OPEN_CALLS} calls open already"
            self._link.send(frontend, CallResult(message.call_id, problem=problem, status_code=503))
        else:
            task = self._loop.create_task(self._answer(frontend, message))
            self._open_calls.add(task)
            task.add_done_callback(self._open_calls.discard)

    async def _answer(self, frontend: bytes, request: CallRequest) -> None:
        result = partial(CallResult, request.call_id)
        try:
            reply = result(value=msgspec.msgpack.encode(await self._run_handler(frontend, request)))
        except RefusedError as refusal:
            reply = result(problem=str(refusal), status_code=refusal.status_code)
        except Exception as error:
            logger.exception("The call %s failed", request.name)
            reply = result(problem=f"{type(error).__name__}: {error}", status_code=500)
        self._link.send(frontend, reply)

    async def _run_handler(self, frontend: bytes, request: CallRequest) -> object:
        if request.name not in self._handlers:
            raise RefusedError(f"this engine does not know the call {request.name[:64]!r}; upgrade its worker")
        call_type, handler = self._handlers[request.name]
        try:
            call = msgspec.msgpack.decode(request.arguments, type=call_type)
        except UNREADABLE as error:
            raise RefusedError(f"the arguments of {request.name} are not valid: {error}") from None
        try:
            async with asyncio.timeout(call.timeout_s):
                return await handler(call, frontend)
        except TimeoutError:
            raise RefusedError(f"{request.name} was not done after {call.timeout_s:g} s", 503) from None
