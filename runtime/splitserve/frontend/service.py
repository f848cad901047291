"""The frontend as its callers see it: HTTP routes, or the offline engine."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from splitserve.frontend.adapters import Adapters, bound_to
from splitserve.frontend.arrivals import Arrival
from splitserve.frontend.call import Call
from splitserve.frontend.catalog import NO_MODEL, Catalog, ServedModel
from splitserve.frontend.control import Control
from splitserve.frontend.errors import RequestError, UnavailableError
from splitserve.frontend.images.loader import ImageLoader
from splitserve.frontend.intake import Intake, Job
from splitserve.frontend.metrics import Metrics, RequestMetrics
from splitserve.frontend.pairing import Site
from splitserve.frontend.query import Query
from splitserve.frontend.request_log import RequestLog
from splitserve.frontend.requests import Limits
from splitserve.frontend.routing_metrics import RoutingCollector
from splitserve.frontend.serving import Pin
from splitserve.frontend.session_moves import SessionMoves
from splitserve.frontend.sessions import Sessions, Turns
from splitserve.frontend.tracing import Tracer
from splitserve.frontend.trainer_groups import TrainerGroups
from splitserve.frontend.weight_updates import WeightUpdates
from splitserve.options import MetricsOptions, RequestLogOptions, RoutingOptions, TraceOptions
from splitserve.protocol.messages import Finish
from splitserve.protocol.secret import ClusterSecret
from splitserve.routing.dispatch import Dispatcher
from splitserve.routing.link import EngineLink
from splitserve.routing.placement import prefer_decoders
from splitserve.routing.pool import EnginePool

MAX_OPEN_CALLS = 32768
MAX_STARTS_PER_TURN = 4096  # an offline batch has no limit, and heartbeats must go on while it starts


class Frontend:
    def __init__(
        self,
        secret: ClusterSecret,
        *,
        engine_type: str,
        routing: RoutingOptions,
        bootstrap_port: int = 0,
        metrics: MetricsOptions | None = None,
        request_log: RequestLogOptions | None = None,
        trace: TraceOptions | None = None,
    ) -> None:
        self.catalog = Catalog()
        self.pool = EnginePool(secret, self.catalog.register)
        self.metrics = Metrics(metrics or MetricsOptions())
        self.request_log = RequestLog(request_log or RequestLogOptions())
        self.metrics.registry.register(self.request_log)
        self.tracer = Tracer(trace or TraceOptions(), engine_type)
        self.control = Control(self.pool, self._abort_own, is_router=engine_type == "router")
        self.weights = WeightUpdates(self.pool, self.control)
        self.trainers = TrainerGroups(self.pool, self.weights)
        self.adapters = Adapters(self.pool)
        self.sessions = Sessions(self.pool, self._trusted_links)
        self.images = ImageLoader()
        self.refusal: str | None = None  # why new work is refused
        self.served_model_name: str | None = None  # a service's own, which beats its workers'
        self.num_open_calls = 0
        self._engine_type = engine_type
        self._worker_wait_s = routing.worker_wait_timeout
        self._dispatcher = Dispatcher(self.pool, routing)
        self.trials = self._dispatcher.trials
        self.session_moves = SessionMoves(self.pool, self.trials)
        self._last_call_at: float | None = None
        self._arrivals: set[Arrival] = set()
        self._calls: set[Call] = set()
        self._num_held_calls = 0
        self._failure: str | None = None
        self._changed = asyncio.Event()
        self._intake = Intake()
        self._site = Site(engine_type, bootstrap_port, deals_by_room=routing.policy == "round-robin")
        self.pool.subscribe(self._changed.set)
        self.metrics.registry.register(
            RoutingCollector(self.pool, self._dispatcher, lambda: self._num_held_calls + self._dispatcher.num_waiting)
        )

    @property
    def model_name(self) -> str | None:
        """What clients call the newest model. None until anything has named one."""
        return self.served_model_name or (self.catalog.latest.name if self.catalog.latest else None)

    @property
    def num_migrations(self) -> int:
        return self._dispatcher.num_resumed + self._dispatcher.num_moved

    @property
    def quiet_s(self) -> float | None:
        """For how long no request has needed a worker. None if none ever has."""
        if self.num_open_calls or self._num_held_calls:
            return 0.0
        return None if self._last_call_at is None else time.monotonic() - self._last_call_at

    @contextlib.asynccontextmanager
    async def call(self, queries: Sequence[Query], *, limits_totals: bool = True) -> AsyncIterator[Call]:
        """Check all of `queries`, then start them. Leaving the block aborts what has not finished."""
        arrived_at = time.monotonic()
        if self.refusal is not None:
            raise UnavailableError(self.refusal)
        if self.num_open_calls >= MAX_OPEN_CALLS:
            raise UnavailableError(f"{MAX_OPEN_CALLS} requests are open already")
        arrival, session = Arrival(queries), queries[0].serving.session
        turns = None if session is None else Turns(self.sessions, session)
        self.num_open_calls += 1
        self._arrivals.add(arrival)
        try:
            prepared = await arrival.unless_aborted(self._prepare(queries, turns, limits_totals=limits_totals))
            model, jobs, wants_canary = prepared or (self.catalog.latest or NO_MODEL, [], False)
            with self._open_call(model, arrived_at, is_streaming=queries[0].is_streaming) as call:
                for query in () if prepared else queries:
                    call.start_aborted(query)
                await self._start(call, jobs, wants_canary=wants_canary)
                self._arrivals.remove(arrival)
                for rid in arrival.aborted_ids:
                    call.abort(rid)
                if prepared and turns:
                    turns.follow(call)
                yield call
        finally:
            self.num_open_calls -= 1
            self._last_call_at = time.monotonic()
            self._arrivals.discard(arrival)
            if turns:
                turns.close()

    async def choose_model(
        self,
        pin: Pin | None = None,
        like: EngineLink | None = None,
        *,
        wants_canary: bool = False,
        among: Sequence[EngineLink] = (),
    ) -> tuple[ServedModel, Limits]:
        """With two trusted revisions up, each gets traffic in proportion to its engines."""
        if not self.pool.ready_links:
            await self._wait_for_worker()
        links = list(among) or self.pool.ready_links
        if like is not None:
            links = [
                link for link in links if link.info.model.model_fingerprint == like.info.model.model_fingerprint
            ] or links
        links = prefer_decoders(self.trials.narrow(links, wants_canary=wants_canary))
        if pin is not None:
            links = [link for link in links if link.info.dp_rank == pin.rank] or links
        model = self.catalog.model_of(random.choice(links))
        fingerprint = model.info.model_fingerprint
        links = [link for link in links if link.info.model.model_fingerprint == fingerprint]
        sizes, max_answers = [link.max_tokens for link in links], max(link.info.max_queued_requests for link in links)
        limits = Limits(min(sizes), max(sizes), model.options.allow_auto_truncate, max_answers=max_answers)
        return dataclasses.replace(model, name=self.served_model_name or model.name), limits

    def dump_crash(self, reason: str) -> None:
        answers = (answer for call in self._calls for answer in call.answers if answer.finish is None)
        self.request_log.on_crash(reason, answers)

    def fail(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.refusal = self._failure = self._failure or reason
        self._changed.set()
        for call in self._calls:
            call.end(Finish(reason="error", status_code=503, message=reason))

    async def close(self) -> None:
        self.fail("the server has shut down")
        await self.pool.close()
        self.catalog.close()
        self._intake.close()
        self.images.close()

    async def _prepare(
        self, queries: Sequence[Query], turns: Turns | None, *, limits_totals: bool
    ) -> tuple[ServedModel, list[Job], bool]:
        """The last value says whether the call is of a canary's share. A session stays on its side."""
        if turns:
            queries = await turns.with_history(queries)
        home = turns.home if turns else None
        wants_canary = self.trials.is_canary(home) and self.trials.current.percent > 0 if home else self.trials.draw()
        queries, model, limits = await self._choose_weights(queries, home, wants_canary=wants_canary)
        self._raise_if_failed()
        try:
            queries = await self.images.load(queries, model, limits_totals=limits_totals)
            jobs = await self._intake.take(queries, model, limits, limits_totals=limits_totals)
        except RequestError:
            self.trials.on_invalid_request(wants_canary=wants_canary)
            raise
        if turns:
            await turns.add(jobs)
        return model, jobs, wants_canary

    async def _choose_weights(
        self, queries: Sequence[Query], home: EngineLink | None, *, wants_canary: bool
    ) -> tuple[Sequence[Query], ServedModel, Limits]:
        """A model, and for each query that names an adapter, what the name stands for on that model's engines."""
        if not self.pool.ready_links:
            await self._wait_for_worker()
        base_name = self.model_name or ""
        choices = [self.adapters.choice_of(query.serving, base_name) for query in queries]
        pin, wanted = queries[0].serving.pin, list(filter(None, choices))
        if not wanted:
            return queries, *await self.choose_model(pin, home, wants_canary=wants_canary)
        await self._wait_for_worker(lambda: self.adapters.holders(wanted), f"had the adapter {wanted[0].name[:300]!r}")
        holders = self.adapters.holders(wanted)
        model, limits = await self.choose_model(pin, home, wants_canary=wants_canary, among=holders)
        holders = [link for link in holders if link.serves(model.info.model_fingerprint)]
        holder = random.choice(prefer_decoders(holders))
        return [bound_to(query, choice, holder) for query, choice in zip(queries, choices, strict=True)], model, limits

    def _abort_own(self, rid: str | None, link: EngineLink | None) -> None:
        for arrival in self._arrivals if link is None else ():
            arrival.abort(rid)
        for call in self._calls:
            call.abort(rid, link)

    @contextlib.contextmanager
    def _open_call(self, model: ServedModel, arrived_at: float, *, is_streaming: bool) -> Iterator[Call]:
        metrics = RequestMetrics(self.metrics, model.name, self._engine_type, is_streaming=is_streaming)
        call = Call(model, self._dispatcher, metrics, self.request_log, arrived_at)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            call.close()

    async def _start(self, call: Call, jobs: Sequence[Job], *, wants_canary: bool) -> None:
        fingerprint = call.model.info.model_fingerprint
        links = [link for link in self.pool.ready_links if link.serves(fingerprint)]
        plans = [(job.query, self._site.orders_of(job), self._site.affinity_of(job, links)) for job in jobs]
        affinity = None
        for count, (query, orders, own_affinity) in enumerate(plans, start=1):
            self._raise_if_failed()
            affinity = affinity if affinity and query.joins_previous else own_affinity
            affinity.wants_canary = wants_canary
            call.start(query, orders, affinity)
            if count % MAX_STARTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _trusted_links(self) -> list[EngineLink]:
        await self._wait_for_worker()
        return self.trials.narrow(self.pool.ready_links, wants_canary=False)

    async def _wait_for_worker(self, suits: Callable[[], object] = lambda: True, what: str = "was ready") -> None:
        self._num_held_calls += 1
        try:
            async with asyncio.timeout(self._worker_wait_s):
                while not (self.pool.ready_links and suits()):
                    self._raise_if_failed()
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise UnavailableError(f"no worker {what} within {self._worker_wait_s:g} s") from None
        finally:
            self._num_held_calls -= 1
            self._last_call_at = time.monotonic()

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise UnavailableError(self._failure)
