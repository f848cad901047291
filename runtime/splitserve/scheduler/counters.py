"""What a scheduler has done since it started."""

from dataclasses import dataclass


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
