"""How an engine is doing: the status that answers a heartbeat, and the periodic log line."""

import logging
import operator
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
from msgspec.structs import astuple

from splitserve.protocol.status import DraftCounts, EngineStatus, GrammarStatus, HandoffStatus
from splitserve.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

MIN_LOG_INTERVAL_S = 1.0


class Monitor:
    def __init__(
        self,
        engine_id: str,
        scheduler: Scheduler,
        grammars: Callable[[], GrammarStatus],
        handoffs: Callable[[], HandoffStatus],
        is_stuck: Callable[[], bool],
        log_interval_steps: int,
    ) -> None:
        self._engine_id = engine_id
        self._scheduler = scheduler
        self._grammars = grammars
        self._handoffs = handoffs
        self._is_stuck = is_stuck
        self._startup_s = max(time.time() - psutil.Process().create_time(), 0.0)
        self._log_interval_steps = log_interval_steps
        self._busy_since_s: float | None = None  # None while the loop waits for messages or transfers
        self._tokens_per_s = 0.0
        # As of the loop's last send. A draining worker exits when it sees no request, so the count must not drop
        # before a request's last output is on its way.
        self._num_unanswered = 0
        self._begin_window()

    def on_wake(self) -> None:
        self._busy_since_s = time.monotonic()

    def on_step(self) -> None:
        now_s, counters = time.monotonic(), self._scheduler.counters
        assert self._busy_since_s is not None
        self._window_s += now_s - self._busy_since_s
        self._busy_since_s = now_s
        self._num_unanswered = self._scheduler.num_requests
        is_long_enough = self._window_s >= MIN_LOG_INTERVAL_S
        if is_long_enough or (self._window_s and not self._before.num_steps):  # the first has no earlier rate to keep
            self._tokens_per_s = (counters.num_generated_tokens - self._before.num_generated_tokens) / self._window_s
        if is_long_enough and counters.num_steps - self._before.num_steps >= self._log_interval_steps:
            self._log()
            self._begin_window()

    def on_wait(self) -> None:
        self._busy_since_s = None
        self._num_unanswered = self._scheduler.num_requests

    def status(self) -> EngineStatus:
        """Called on the link's thread. It only reads numbers, which may be from either side of a change."""
        scheduler, cache, counters = self._scheduler, self._scheduler.cache, self._scheduler.counters
        busy_since_s, num_queued = self._busy_since_s, len(scheduler.waiting)
        return EngineStatus(
            engine_id=self._engine_id,
            stalled_s=0.0 if busy_since_s is None else time.monotonic() - busy_since_s,
            num_running=max(scheduler.num_requests, self._num_unanswered, num_queued) - num_queued,
            num_queued=num_queued,
            num_queued_tokens=scheduler.waiting.num_tokens,
            num_used_tokens=cache.num_used_pages * cache.page_size,
            num_evictable_tokens=cache.num_evictable_pages * cache.page_size,
            num_preemptions=counters.num_preemptions,
            num_steps=counters.num_steps,
            num_graph_steps=counters.num_graph_steps,
            num_failed_handoffs=counters.num_failed_loads + counters.num_failed_stores,
            cache_hit_rate=counters.num_cached_tokens / max(counters.num_prompt_tokens, 1),
            tokens_per_s=self._tokens_per_s if scheduler.num_requests and not scheduler.is_paused else 0.0,
            is_paused=scheduler.is_paused,
            grammars=self._grammars(),
            handoffs=self._handoffs(),
            tiers=scheduler.tiers.status(),
            max_running=scheduler.max_running,
            num_queued_again=scheduler.waiting.num_preempted,
            num_evicted_tokens=cache.num_evicted_pages * cache.page_size,
            queue_time_s=counters.queue_time_s.snapshot(),
            startup_s=self._startup_s,
            last_tokens_per_s=self._tokens_per_s,
            is_stuck=self._is_stuck(),
            num_generated_tokens=counters.num_generated_tokens,
            num_prompt_tokens=counters.num_prompt_tokens,
            drafts=counters.drafts,
            clock_s=time.monotonic(),
        )

    def _begin_window(self) -> None:
        self._window_s = 0.0  # of time spent on steps, so that pauses between requests do not dilute the rates
        self._before = replace(self._scheduler.counters)

    def _log(self) -> None:
        status, now, before = self.status(), self._scheduler.counters, self._before
        logger.info(
            "running %d, queued %d, cache hits %.0f%%, KV usage %.0f%%, computed %.0f tokens/s, "
            "generated %.0f tokens/s, graph steps %.0f%%, preemptions %d, "
            "prefill bootstrap %d, prefill inflight %d, decode prealloc %d, decode transfer %d%s",
            status.num_running,
            status.num_queued,
            100 * status.cache_hit_rate,
            100 * status.num_used_tokens / self._scheduler.limits.max_total_tokens,
            (now.num_computed_tokens - before.num_computed_tokens) / self._window_s,
            self._tokens_per_s,
            100 * (now.num_graph_steps - before.num_graph_steps) / (now.num_steps - before.num_steps),
            status.num_preemptions,
            status.handoffs.sending.num_waiting,
            status.handoffs.sending.num_moving,
            status.handoffs.receiving.num_waiting,
            status.handoffs.receiving.num_moving,
            _describe_drafts(now.drafts, before.drafts or DraftCounts()),
        )


def _describe_drafts(now: DraftCounts | None, before: DraftCounts) -> str:
    if now is None:
        return ""
    recent = DraftCounts(*map(operator.sub, astuple(now), astuple(before)))
    return f", accept length {recent.accept_length:.2f}, accept rate {recent.accept_rate:.0%}"
