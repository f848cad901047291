"""Calls to an engine, until they are answered. Every call gets an answer: the engine's, or why there is none."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from splitserve.protocol.calls import EngineCall
from splitserve.protocol.decoding import UNREADABLE
from splitserve.protocol.messages import HEARTBEAT_TIMEOUT_S, CallRequest, CallResult

if TYPE_CHECKING:
    from splitserve.routing.link import EngineLink

Result = TypeVar("Result")


@dataclass(frozen=True)
class EngineAnswer(Generic[Result]):
    link: "EngineLink"
    value: Result | None = None
    problem: str | None = None  # why it refused, or did not answer
    status_code: int = 200


def problems_of(answers: Iterable[EngineAnswer[Result]]) -> list[str]:
    """Each problem once, after the engines that have it."""
    engines: dict[str, list[str]] = {}
    for answer in answers:
        if answer.problem is not None:
            engines.setdefault(answer.problem, []).append(answer.link.name)
    return [f"{', '.join(names)}: {problem}" for problem, names in engines.items()]


class OpenCalls:
    def __init__(self, link: "EngineLink") -> None:
        self._link = link
        self._call_ids = itertools.count()
        self._on_result: dict[int, Callable[[CallResult], None]] = {}

    def begin(self, call: EngineCall[Result]) -> asyncio.Future[EngineAnswer[Result]]:
        loop, call_id = asyncio.get_running_loop(), next(self._call_ids)
        answer: asyncio.Future[EngineAnswer[Result]] = loop.create_future()
        timeout_s = call.timeout_s + HEARTBEAT_TIMEOUT_S  # the engine's own deadline comes first
        deadline = loop.call_later(timeout_s, self._fail, call_id, f"no answer in {timeout_s:g} s")

        def on_result(result: CallResult) -> None:
            deadline.cancel()
            if not answer.cancelled():
                answer.set_result(self._read(result, call.result_type()))

        self._on_result[call_id] = on_result
        if self._link.is_open:
            self._link.send(CallRequest(call_id, type(call).__name__, msgspec.msgpack.encode(call)))
        else:
            self._fail(call_id, "the link to the engine has closed")
        return answer

    def finish(self, result: CallResult) -> None:
        if on_result := self._on_result.pop(result.call_id, None):
            on_result(result)

    def fail_all(self, problem: str) -> None:
        for call_id in list(self._on_result):
            self._fail(call_id, problem)

    def _fail(self, call_id: int, problem: str) -> None:
        self.finish(CallResult(call_id, problem=problem, status_code=503))

    def _read(self, result: CallResult, result_type: Any) -> EngineAnswer[Any]:
        if result.problem is not None:
            return EngineAnswer(self._link, None, result.problem, result.status_code)
        try:
            return EngineAnswer(self._link, msgspec.msgpack.decode(result.value, type=result_type))
        except UNREADABLE as error:
            return EngineAnswer(self._link, None, f"its answer cannot be read: {error}", 500)
