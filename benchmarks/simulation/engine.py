"""The real scheduler and cache, with a timer for a GPU. To its frontend, an engine is its own channel."""

import asyncio
import random
from collections import Counter, deque
from collections.abc import Callable
from typing import cast

from simulation.network import Room, SimulatedTransfers
from simulation.steps import StepTimes
from splitserve.cache.groups import CacheGroup, FullAttention
from splitserve.options import Role, SchedulerOptions
from splitserve.protocol import messages
from splitserve.protocol.info import EngineInfo, ModelInfo
from splitserve.protocol.status import EngineStatus
from splitserve.scheduler.guides import Guides
from splitserve.scheduler.request import RequestKey
from splitserve.scheduler.scheduler import Scheduler
from splitserve.scheduler.step import Capacity, StepResult

PAGE_SIZE = 16
DEPTH = 2
MODEL = ModelInfo(
    model_path="simulated",
    model_type="llama",
    architectures=[],
    vocab_size=128256,
    context_length=131072,
    eos_token_ids=[],
    model_fingerprint="simulated",
    kv_fingerprint="simulated",
)


class SimulatedEngine:
    def __init__(
        self,
        role: Role,
        rank: int,
        times: StepTimes,
        options: SchedulerOptions,
        rooms: dict[int, Room],
        link_gb_s: float,
    ) -> None:
        self.endpoint = f"{role}-{rank}"
        self.token_gaps_ms: Counter[int] = Counter()  # how many tokens came after a step of each length
        self._times = times
        self._loop = asyncio.get_running_loop()
        self._transfers = SimulatedTransfers(rooms, times.token_bytes / (link_gb_s * 1e9), self._turn)
        group = CacheGroup(FullAttention(1, 1), 1, times.pool_tokens // PAGE_SIZE, times.token_bytes * PAGE_SIZE)
        capacity = Capacity(
            options.max_running_requests, options.chunked_prefill_size, MODEL.context_length, PAGE_SIZE, (group,)
        )
        self.scheduler = Scheduler(capacity, MODEL, options, self._transfers, cast(Guides, None))
        self._info = EngineInfo(
            protocol_version=messages.PROTOCOL_VERSION,
            engine_id=self.endpoint,
            role=role,
            dp_rank=rank,
            model=MODEL,
            page_size=PAGE_SIZE,
            max_total_num_tokens=times.pool_tokens,
            bootstrap_port=1 if role == "prefill" else None,
        )
        self._step_ends: deque[float] = deque()  # of those in flight
        self._on_message: Callable[[messages.ToFrontend], None] = lambda message: None

    def listen(self, on_message: Callable[[messages.ToFrontend], None], on_end: Callable[[str], None]) -> None:
        self._on_message = on_message

    def send(self, message: messages.ToEngine) -> None:
        self._loop.call_soon(self._handle, message)

    def close(self) -> None:
        self._on_message = lambda message: None

    def _handle(self, message: messages.ToEngine) -> None:
        match message:
            case messages.Hello():
                self._on_message(self._info)
            case messages.Heartbeat():
                self._on_message(EngineStatus(engine_id=self.endpoint, num_running=self.scheduler.num_requests))
            case messages.CallRequest():  # the only one is to watch the prefixes, and none are cached yet
                self._on_message(messages.CallResult(message.call_id, b"\xc0"))
            case messages.SubmitBatch(submits):
                for submit in submits:
                    self.scheduler.add(b"", submit)
                self._turn()
            case messages.Abort(rid, attempt):
                self.scheduler.abort(RequestKey(b"", rid, attempt))

    def _turn(self) -> None:
        self.scheduler.on_transfers(self._transfers.poll())
        if changes := self.scheduler.cache.marks.take_changes():
            self._on_message(changes)
        for outputs in self.scheduler.take_outputs().values():
            self._on_message(messages.Outputs(outputs))
        while len(self._step_ends) < DEPTH and (plan := self.scheduler.plan_step()):
            seconds = self._times.seconds(plan)
            self._step_ends.append((self._step_ends[-1] if self._step_ends else self._loop.time()) + seconds)
            self.token_gaps_ms[round(1000 * seconds)] += plan.num_new_tokens.count(1)
            self._loop.call_at(self._step_ends[-1], self._commit, len(plan.rows))

    def _commit(self, num_rows: int) -> None:
        self._step_ends.popleft()
        self.scheduler.commit(StepResult([[random.getrandbits(16)]] * num_rows))
        self._turn()
