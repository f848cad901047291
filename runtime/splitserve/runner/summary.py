"""The line that tells where a device's memory went."""

from splitserve.progress import format_bytes
from splitserve.protocol.calls import MemoryUsage
from splitserve.runner.memory import Memory
from splitserve.scheduler.step import Capacity


def memory_summary(device: str, before: Memory, usage: MemoryUsage, capacity: Capacity) -> str:
    """`before` is from before the weights came. The parts add up to the whole."""
    num_tokens, num_sliding_tokens = (capacity.groups[index].num_pages * capacity.page_size for index in (0, -1))
    sliding = f", and {num_sliding_tokens:,} in sliding layers" if capacity.groups[-1].slides else ""
    parts = {
        "in use before": before.total_bytes - before.free_bytes,
        "weights": usage.weight_bytes,
        **({f"KV pool of {num_tokens:,} tokens{sliding}": usage.kv_bytes} if usage.kv_bytes else {}),
        **({"CUDA graphs": usage.graph_bytes} if usage.graph_bytes else {}),
    }
    parts["left for steps and all else"] = before.total_bytes - sum(parts.values())
    shares = "; ".join(f"{name}: {format_bytes(num_bytes)}" for name, num_bytes in parts.items())
    return f"Memory on {device}: {format_bytes(before.total_bytes)}; {shares}"
