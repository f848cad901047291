"""How an engine is doing: its answer to a heartbeat."""

import msgspec

from splitserve.protocol.values import Message, Value


class GrammarStatus(Value, frozen=True, kw_only=True):
    num_queued: int = 0  # requests that wait for their grammar or logit processor; the rest count from the start
    num_compilations: int = 0
    compile_s: float = 0.0  # of those, with their waits
    num_cache_hits: int = 0  # also of a grammar that was still compiling
    num_failures: int = 0
    num_timeouts: int = 0


class Distribution(Value, frozen=True, kw_only=True):
    bounds: list[float] = []
    counts: list[int] = msgspec.field(default_factory=lambda: [0])  # up to each bound, and above the last
    total: float = 0.0


class HandoffQueues(Value, frozen=True, kw_only=True):
    num_waiting: int = 0  # for their peer, for room or for their first step
    num_moving: int = 0


class HandoffStatus(Value, frozen=True, kw_only=True):
    sending: HandoffQueues = HandoffQueues()
    receiving: HandoffQueues = HandoffQueues()
    received_bytes: dict[str, int] = {}  # of KV since the start, by transport
    num_never_paired: int = 0  # of the failed ones, since the start
    latency_ms: Distribution = Distribution()  # this and the next of sent ones, from their prompt's last step on
    speed_gb_s: Distribution = Distribution()
    last_failure: str = ""
    fallback: str = ""  # why some peer's KV did not come by the best transport


class TierStatus(Value, frozen=True, kw_only=True):
    max_host_tokens: int = 0
    num_host_tokens: int = 0
    num_saved_tokens: int = 0  # from the device to the host; this and the rest count from the start
    num_restored_tokens: int = 0
    num_stored_tokens: int = 0  # from the host to storage
    num_prefetched_tokens: int = 0
    storage_faults: dict[str, int] = {}


class DraftCounts(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Of an engine that speculates. A pass counts even if it had no draft, unless it ended a prompt."""

    num_passes: int = 0
    num_proposed: int = 0  # the depths of their drafts
    num_accepted: int = 0

    @property
    def accept_length(self) -> float:
        """Tokens per pass."""
        return 1 + self.num_accepted / self.num_passes if self.num_passes else 0.0

    @property
    def accept_rate(self) -> float:
        return self.num_accepted / max(self.num_proposed, 1)

    def plus(self, other: "DraftCounts | None") -> "DraftCounts":
        if other is None:
            return self
        return DraftCounts(
            self.num_passes + other.num_passes,
            self.num_proposed + other.num_proposed,
            self.num_accepted + other.num_accepted,
        )


class EngineStatus(Message, frozen=True, kw_only=True):
    """Sent by the link's own thread, so it keeps coming during a long step."""

    engine_id: str
    stalled_s: float = 0.0  # how long the loop has had work without finishing a step
    num_running: int = 0
    num_queued: int = 0
    num_queued_tokens: int = 0
    num_used_tokens: int = 0  # KV that running requests hold
    num_evictable_tokens: int = 0
    num_preemptions: int = 0  # this and the next three count from the engine's start
    num_steps: int = 0
    num_graph_steps: int = 0
    num_failed_handoffs: int = 0
    cache_hit_rate: float = 0.0
    tokens_per_s: float = 0.0
    is_paused: bool = False
    grammars: GrammarStatus = GrammarStatus()
    handoffs: HandoffStatus = HandoffStatus()
    tiers: TierStatus | None = None
    max_running: int = 0
    num_queued_again: int = 0  # of the queued ones, after a preemption
    num_evicted_tokens: int = 0  # since the start, to make room
    queue_time_s: Distribution = Distribution()  # until a request's first admission
    startup_s: float = 0.0
    last_tokens_per_s: float = 0.0  # unlike `tokens_per_s`, it stays when the engine falls idle
    is_stuck: bool = False  # its step has taken far longer than steps of that size do
    num_generated_tokens: int = 0  # this and the next since the start
    num_prompt_tokens: int = 0
    clock_s: float = 0.0  # the engine's own, against which its counts give rates
    drafts: DraftCounts | None = None  # since the start
