"""The line that tells where a device's memory went."""

from splitserve.progress import format_bytes
from splitserve.protocol.calls import MemoryUsage
from splitserve.runner.memory import Memory
from splitserve.scheduler.step import Capacity


def memory_summary(device: str, before: Memory, usage: MemoryUsage, capacity: Capacity) -> str:
    """`before` is from before the weights came. The parts add up to the whole."""
    num_tokens = capacity.groups[0].num_pages * capacity.page_size
    parts = {
        "in use before": before.total_bytes - before.free_bytes,
        "weights": usage.weight_bytes,
        **({f"KV pool of {num_tokens:,} tokens": usage.kv_bytes} if usage.kv_bytes else {}),  # an encoder has none
        **({"CUDA graphs": usage.graph_bytes} if usage.graph_bytes else {}),
    }
    parts["left for steps and all else"] = before.total_bytes - sum(parts.values())
    shares = "; ".join(f"{name}: {format_bytes(num_bytes)}" for name, num_bytes in parts.items())
    return f"Memory on {device}: {format_bytes(before.total_bytes)}; {shares}"
