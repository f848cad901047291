"""Offers conversations to a server, at a rate or from a number of clients."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from splitserve.bench.client import Client, Exchange
from splitserve.bench.loads import Conversation, Json, following

LAG_PROBE_INTERVAL_S = 0.05

Arrivals = Literal["poisson", "even"]


@dataclass(frozen=True)
class Pace:
    """Conversations start at `rate` per second, whatever the server does, or `concurrency` are open at a time."""

    rate: float = math.inf
    concurrency: int | None = None
    arrivals: Arrivals = "poisson"

    @property
    def label(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} at a time"
        return "all at once" if self.rate == math.inf else f"{self.rate:g}/s"

    def start_times_s(self, count: int, seed: int) -> list[float]:
        """Poisson arrivals are scaled to span what even ones do, so that a short run has the rate that it names."""
        draws = random.Random(f"arrivals {seed}")
        gaps = [draws.expovariate(1.0) if self.arrivals == "poisson" else 1.0 for _ in range(count - 1)]
        scale = len(gaps) / (sum(gaps) or 1) / self.rate
        return [scale * moment for moment in itertools.accumulate(gaps, initial=0.0)]


@dataclass
class Traffic:
    """What came of one run."""

    exchanges: list[Exchange] = field(default_factory=list)  # in the order of their starts
    max_lag_s: float = 0.0  # the longest that this process kept a due timer waiting, and so perhaps a token


async def offer(
    client: Client, conversations: Sequence[Conversation], pace: Pace, seed: int, on_request_end: Callable[[], None]
) -> Traffic:
    traffic, loop = Traffic(), asyncio.get_running_loop()

    async def converse(conversation: Conversation) -> None:
        request: Json = {}
        answer, failed = "", None
        for turn in conversation:
            traffic.exchanges.append(exchange := Exchange())
            if failed is None:
                request = following(request, answer, turn) if request else turn
                answer = await client.ask(request, exchange)
                failed = exchange if exchange.error else None
            else:
                exchange.sent_s = exchange.ended_s = failed.ended_s
                exchange.error = "not sent, as an earlier turn had failed"
            on_request_end()

    async def converse_in_turn(queue: Iterator[Conversation]) -> None:
        for conversation in queue:
            await converse(conversation)

    watching = asyncio.create_task(_watch_lag(traffic))
    try:
        async with asyncio.TaskGroup() as tasks:
            if pace.concurrency:
                queue = iter(conversations)
                for _ in range(min(pace.concurrency, len(conversations))):
                    tasks.create_task(converse_in_turn(queue))
            else:
                start_s = loop.time()
                for due_s, conversation in zip(
                    pace.start_times_s(len(conversations), seed), conversations, strict=True
                ):
                    await asyncio.sleep(start_s + due_s - loop.time())
                    tasks.create_task(converse(conversation))
    finally:
        watching.cancel()
    return traffic


async def _watch_lag(traffic: Traffic) -> None:
    loop = asyncio.get_running_loop()
    while True:
        due_s = loop.time() + LAG_PROBE_INTERVAL_S
        await asyncio.sleep(LAG_PROBE_INTERVAL_S)
        traffic.max_lag_s = max(traffic.max_lag_s, loop.time() - due_s)
