"""Chooses the calls that are traced. A trace is written once its call has ended, so a token pays nothing for it."""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from splitserve.frontend.call import Call
from splitserve.frontend.query import Query
from splitserve.frontend.stages import MAX_TRACED_ANSWERS
from splitserve.options import TraceOptions

if TYPE_CHECKING:
    from splitserve.frontend.spans import SpanWriter

# The W3C's form, in which neither id is all zeros. The group is the flags.
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})(?:-.*)?")
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_SAMPLED = 1


class Tracer:
    def __init__(self, options: TraceOptions, engine_type: str) -> None:
        self._writer: SpanWriter | None = None
        if options.enable_trace:
            from splitserve.frontend import spans  # the SDK and its exporters are slow to import

            self._writer = spans.SpanWriter(options.endpoint, engine_type)
        self._rate_per_s = options.max_traces_per_second
        self._allowance = self._max_allowance = max(self._rate_per_s, 1) if self._rate_per_s else 0
        self._allowed_at = time.monotonic()

    def follow(
        self,
        opening: AbstractAsyncContextManager[Call],
        queries: Sequence[Query],
        method: str,
        path: str,
        headers: Iterable[tuple[bytes, bytes]],
    ) -> AbstractAsyncContextManager[Call]:
        """`opening` itself, or one that also writes the call's trace."""
        if self._writer is None:
            return opening
        context = {name: value for name, value in headers if name in _CONTEXT_HEADERS}
        parent = _TRACEPARENT.fullmatch(context.get(b"traceparent", b""))
        if not (int(parent[1], 16) & _SAMPLED if parent else self._take_allowance(queries)):
            return opening
        carrier = {name.decode(): value.decode("latin-1") for name, value in context.items()}
        return _traced(self._writer, opening, method, path, carrier)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        if self._writer is not None:
            self._writer.close()

    def _take_allowance(self, queries: Sequence[Query]) -> bool:
        """A rate, and not a share: a quiet service traces every request, and a busy one pays a fixed price."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._allowed_at) * self._rate_per_s, self._max_allowance)
        self._allowed_at = now
        if self._allowance < 1:
            return False
        self._allowance -= min(sum(query.sampling.n for query in queries), MAX_TRACED_ANSWERS)  # it may go into debt
        return True


@contextlib.asynccontextmanager
async def _traced(
    writer: "SpanWriter", opening: AbstractAsyncContextManager[Call], method: str, path: str, carrier: dict[str, str]
) -> AsyncIterator[Call]:
    began_at, call, failure = time.monotonic(), None, None
    try:
        async with opening as call:
            yield call
    except Exception as error:
        failure = error
        raise
    finally:
        writer.write(method, path, carrier, began_at, call, failure)
