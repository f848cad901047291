"""One run: users, the real routing code, and simulated engines."""

import asyncio
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from simulation.clock import SimulatedLoop
from simulation.engine import MODEL, SimulatedEngine
from simulation.network import Room
from simulation.steps import StepTimes
from simulation.traces import Trace
from splitserve.options import Role, RoutingOptions, SchedulerOptions
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.protocol.secret import ClusterSecret
from splitserve.routing.channel import Channel
from splitserve.routing.dispatch import Dispatcher
from splitserve.routing.placement import Affinity
from splitserve.routing.pool import EnginePool
from splitserve.routing.worker import Listing, WorkerSpec

REPORT_INTERVAL = 2**20  # the gaps between tokens are taken from the engines, which spares an event for each


@dataclass(frozen=True)
class Setup:
    times: StepTimes
    trace: Trace
    workers: dict[Role, int]
    routing: RoutingOptions = field(default_factory=RoutingOptions)
    scheduler: SchedulerOptions = field(default_factory=SchedulerOptions)
    link_gb_s: float = 25.0
    warm_up_s: float = 60.0
    window_s: float = 40.0


@dataclass
class Figures:
    """Of the window after the warm-up."""

    requests_per_s: float = 0.0  # that ended
    first_token_ms: list[float] = field(default_factory=list)  # of those that began; if unanswered, their wait so far
    token_gaps_ms: Counter[int] = field(default_factory=Counter)
    placement_ms: list[float] = field(default_factory=list)  # of real CPU time
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0  # on the engine that answered


def at_rate(setup: Setup, requests_per_s: float) -> Figures:
    """Conversations begin at random, whatever has become of the earlier ones."""
    return _simulate(setup, requests_per_s / setup.trace.mean_turns, 0)


def at_concurrency(setup: Setup, num_requests: int) -> Figures:
    """Users who never pause, and begin a new conversation when one ends."""
    return _simulate(setup, 0, num_requests)


def _simulate(setup: Setup, conversations_per_s: float, num_busy_users: int) -> Figures:
    async def run() -> Figures:
        return await _Service(setup).run(conversations_per_s, num_busy_users)

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(run())


class _Pool(EnginePool):
    def __init__(self, engines: list[SimulatedEngine]) -> None:
        super().__init__(ClusterSecret(), lambda link: asyncio.sleep(0))
        self._engines = {engine.endpoint: engine for engine in engines}

    def open_channel(self, endpoint: str) -> Channel:
        return cast(Channel, self._engines[endpoint])


class _Service:
    def __init__(self, setup: Setup) -> None:
        rooms: dict[int, Room] = {}
        self._engines = [
            SimulatedEngine(role, rank, setup.times, setup.scheduler, rooms, setup.link_gb_s)
            for role, count in setup.workers.items()
            for rank in range(count)
        ]
        self._setup = setup
        self._pool = _Pool(self._engines)
        self._dispatcher = Dispatcher(self._pool, setup.routing)
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._figures = Figures()
        self._unanswered: dict[object, float] = {}  # when each began

    async def run(self, conversations_per_s: float, num_busy_users: int) -> Figures:
        for engine in self._engines:
            listing = Listing(0, (engine.endpoint,))
            await self._pool.add_now(WorkerSpec(f"http://{engine.endpoint}", partial(asyncio.sleep, 0, listing)))
        users = [asyncio.create_task(self._be_busy()) for _ in range(num_busy_users)]
        users += [asyncio.create_task(self._arrive(conversations_per_s))] if conversations_per_s else []
        await asyncio.sleep(self._setup.warm_up_s)
        figures = self._figures = Figures()
        self._unanswered.clear()
        for engine in self._engines:
            engine.token_gaps_ms = figures.token_gaps_ms
        await asyncio.sleep(self._setup.window_s)
        figures.first_token_ms += [1000 * (self._loop.time() - began_at) for began_at in self._unanswered.values()]
        for user in users:
            assert user.cancel(), user.result()
        await asyncio.wait(users)
        await self._pool.close()
        return figures

    async def _arrive(self, conversations_per_s: float) -> None:
        draw = random.Random(0)
        async with asyncio.TaskGroup() as conversations:
            while True:
                await asyncio.sleep(draw.expovariate(conversations_per_s))
                conversations.create_task(self._converse(pauses=True))

    async def _be_busy(self) -> None:
        while True:
            await self._converse(pauses=False)

    async def _converse(self, *, pauses: bool) -> None:
        history: list[int] = []
        for turn in self._setup.trace.conversation(next(self._numbers)):
            await asyncio.sleep(turn.thinking_s if pauses else 0)
            history = history + turn.new_ids
            history = history + await self._ask(history, turn.num_answer_tokens)

    async def _ask(self, prompt_ids: list[int], num_tokens: int) -> list[int]:
        request = GenerationRequest(prompt_ids=prompt_ids, sampling=Sampling(), max_new_tokens=num_tokens)
        has_grown, figures, began_at = asyncio.Event(), self._figures, time.thread_time()
        generation = self._dispatcher.start(request, MODEL, REPORT_INTERVAL, has_grown.set, Affinity(), None)
        figures.placement_ms.append(1000 * (time.thread_time() - began_at))
        self._unanswered[generation] = self._loop.time()
        while generation.finish is None:
            await has_grown.wait()
            has_grown.clear()
            if generation in self._unanswered:
                figures.first_token_ms.append(1000 * (self._loop.time() - self._unanswered.pop(generation)))
                figures.num_prompt_tokens += len(prompt_ids)
                figures.num_cached_tokens += generation.cached_tokens.device
        assert generation.finish.reason == "length", generation.finish
        self._figures.requests_per_s += 1 / self._setup.window_s
        return generation.output_ids
