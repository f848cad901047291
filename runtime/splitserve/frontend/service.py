"""The frontend as its callers see it: HTTP routes, or the offline engine."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from splitserve.frontend.call import Call
from splitserve.frontend.catalog import Catalog, ServedModel
from splitserve.frontend.errors import BadRequestError, UnavailableError
from splitserve.frontend.metrics import Metrics, RequestMetrics, RoutingCollector
from splitserve.frontend.query import Chat, Limits, Query
from splitserve.protocol.messages import Finish, GenerationRequest
from splitserve.protocol.secret import ClusterSecret
from splitserve.routing.dispatch import Dispatcher
from splitserve.routing.link import EngineLink, LinkError
from splitserve.routing.placement import LeastLoad, token_limit
from splitserve.routing.pool import EnginePool

MAX_OPEN_CALLS = 32768
MAX_REPEATED_TOKENS = 2**24  # each sample takes its own copy of the prompt to its engine
MAX_STARTS_PER_TURN = 4096  # an offline batch has no limit, and heartbeats must go on while it starts
MAX_INLINE_CHARS = 4096  # more text than this is tokenized off the event loop
CHARS_PER_ITEM = 64  # what a prompt or a message costs besides its text
IDS_PER_CHAR = 64  # ids are only checked, which is this much cheaper than tokenizing


class Frontend:
    def __init__(self, secret: ClusterSecret, *, engine_type: str, worker_wait_s: float) -> None:
        self.catalog = Catalog()
        self.pool = EnginePool(secret, self.catalog.register)
        self.metrics = Metrics()
        self.refusal: str | None = None  # why new work is refused
        self.served_model_name: str | None = None  # a service's own, which beats its workers'
        self.num_open_calls = 0
        self._engine_type = engine_type
        self._worker_wait_s = worker_wait_s
        self._dispatcher = Dispatcher(self.pool, LeastLoad(), worker_wait_s)
        self._calls: set[Call] = set()
        self._num_held_calls = 0
        self._failure: str | None = None
        self._changed = asyncio.Event()
        self._tokenizing = ThreadPoolExecutor(2, thread_name_prefix="splitserve-tokenizer")
        self.pool.subscribe(self._changed.set)
        self.metrics.registry.register(
            RoutingCollector(self.pool, self._dispatcher, lambda: self._num_held_calls + self._dispatcher.num_waiting)
        )

    @contextlib.asynccontextmanager
    async def call(self, queries: Sequence[Query]) -> AsyncIterator[Call]:
        """Check all of `queries`, then start them. Leaving the block aborts what has not finished."""
        arrived_at = time.monotonic()
        if self.refusal is not None:
            raise UnavailableError(self.refusal)
        if self.num_open_calls >= MAX_OPEN_CALLS:
            raise UnavailableError(f"{MAX_OPEN_CALLS} requests are open already")
        self.num_open_calls += 1
        try:
            model, limits = await self._choose_model()
            requests = await self._build_requests(queries, model, limits)
            with self._open_call(model, arrived_at, is_streaming=queries[0].stream_interval is not None) as call:
                await self._start(call, queries, requests)
                yield call
        finally:
            self.num_open_calls -= 1

    def abort(self, rid: str | None) -> None:
        """Abort the answers with this id, and those of the batch or samples that it stands for. None aborts all."""
        for call in self._calls:
            call.end(Finish(reason="abort", message="Aborted."), rid)

    def fail(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.refusal = self._failure = self._failure or reason
        self._changed.set()
        for call in self._calls:
            call.end(Finish(reason="error", status_code=503, message=reason))

    async def flush_cache(self) -> list[str]:
        """Empty every engine's prefix cache. Gives a reason for each engine that did not."""
        if not self.pool.links:
            return ["no engine is connected"]
        return [problem for problem in await asyncio.gather(*map(_flush, self.pool.links)) if problem]

    async def close(self) -> None:
        self.fail("the server has shut down")
        await self.pool.close()
        self.catalog.close()
        self._tokenizing.shutdown(wait=False)

    @contextlib.contextmanager
    def _open_call(self, model: ServedModel, arrived_at: float, *, is_streaming: bool) -> Iterator[Call]:
        metrics = RequestMetrics(self.metrics, model.name, self._engine_type, is_streaming=is_streaming)
        call = Call(model, self._dispatcher, metrics, arrived_at)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            call.close()

    async def _start(self, call: Call, queries: Sequence[Query], requests: list[list[GenerationRequest]]) -> None:
        for count, (query, samples) in enumerate(zip(queries, requests, strict=True), start=1):
            self._raise_if_failed()
            call.start(query, samples)
            if count % MAX_STARTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _choose_model(self) -> tuple[ServedModel, Limits]:
        """With two revisions up, each gets traffic in proportion to its engines."""
        if not self.pool.ready_links:
            await self._wait_for_worker()
        links = [link for link in self.pool.ready_links if link.info.role != "prefill"] or self.pool.ready_links
        model = self.catalog.model_of(random.choice(links))
        fingerprint = model.info.model_fingerprint
        sizes = [token_limit(link.info) for link in links if link.info.model.model_fingerprint == fingerprint]
        return dataclasses.replace(model, name=self.served_model_name or model.name), Limits(min(sizes), max(sizes))

    async def _wait_for_worker(self) -> None:
        self._num_held_calls += 1
        try:
            async with asyncio.timeout(self._worker_wait_s):
                while not self.pool.ready_links:
                    self._raise_if_failed()
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise UnavailableError(f"no worker was ready within {self._worker_wait_s:g} s") from None
        finally:
            self._num_held_calls -= 1

    async def _build_requests(
        self, queries: Sequence[Query], model: ServedModel, limits: Limits
    ) -> list[list[GenerationRequest]]:
        def build() -> list[list[GenerationRequest]]:
            requests = [model.requests_for(query, limits) for query in queries]
            if sum(len(sample.prompt_ids) for samples in requests for sample in samples[1:]) > MAX_REPEATED_TOKENS:
                field = queries[0].names.sampling_prefix + "n"
                raise BadRequestError(field, f"the samples repeat more than {MAX_REPEATED_TOKENS} prompt tokens")
            return requests

        if sum(map(_cost_in_chars, queries)) <= MAX_INLINE_CHARS:
            return build()
        self._raise_if_failed()
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, build)

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise UnavailableError(self._failure)


def _cost_in_chars(query: Query) -> int:
    match query.prompt:
        case str(text):
            return CHARS_PER_ITEM + len(text)
        case Chat(messages=messages, template_variables=variables):
            return len(str(variables)) + sum(CHARS_PER_ITEM + sum(map(len, message.values())) for message in messages)
        case token_ids:
            return 1 + len(token_ids) // IDS_PER_CHAR


async def _flush(link: EngineLink) -> str | None:
    try:
        result = await link.flush_cache()
    except LinkError as error:
        return str(error)
    return None if result.ok else f"{link.info.role} rank {link.info.dp_rank}: {result.message}"
