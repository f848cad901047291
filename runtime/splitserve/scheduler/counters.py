"""What a scheduler has done since it started."""

from dataclasses import dataclass, field

from splitserve.protocol.status import DraftCounts
from splitserve.protocol.tally import Tally

QUEUE_TIME_BOUNDS_S = (
    *(0, 0.001, 0.005, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 3, 4, 5, 10, 15, *range(20, 100, 10)),
    *(*range(100, 1000, 100), *range(1000, 2000, 200), 2000, 2500, 3000),
)


@dataclass(slots=True)
class Counters:
    num_steps: int = 0
    num_graph_steps: int = 0
    num_computed_tokens: int = 0
    num_generated_tokens: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0  # of those prompt tokens, from any source
    num_preemptions: int = 0
    num_failed_loads: int = 0
    num_failed_stores: int = 0
    drafts: DraftCounts | None = None
    queue_time_s: Tally = field(default_factory=lambda: Tally(QUEUE_TIME_BOUNDS_S))
