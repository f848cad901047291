"""The best that any engine could do on this GPU, if it were bound only by reading memory or by multiplying."""

import json
from typing import NamedTuple

import torch
import triton

from splitserve.bench.shapes import COMPARED_SHAPES, SHAPES
from splitserve.bench.workloads import Lengths, throughput_lengths


class Rates(NamedTuple):
    gpu: str
    bytes_per_s: float
    operations_per_s: float


def measure_rates() -> Rates:
    """The product runs for seconds, because a GPU slows down to its power limit."""
    values = torch.randn(2**30, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    read_ms = triton.testing.do_bench(values.sum, return_mode="median")
    product_ms = triton.testing.do_bench(lambda: matrix @ matrix.T, warmup=1000, rep=1000, return_mode="median")
    return Rates(torch.cuda.get_device_name(), values.nbytes / read_ms * 1000, 2 * 8192**3 / product_ms * 1000)


def seconds(shape: str, requests: list[Lengths], rates: Rates) -> float:
    """Every step reads all weights and its sequences' KV. Every token meets each weight and each earlier token."""
    config = SHAPES[shape]
    width, num_layers = config["hidden_size"], config["num_hidden_layers"]
    query_width, kv_width = (
        config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads")
    )
    layer_weights = num_layers * width * (2 * query_width + 2 * kv_width + 3 * config["intermediate_size"])
    head_weights = width * config["vocab_size"]

    num_bytes = 2 * (layer_weights + head_weights) * max(request.output for request in requests)
    num_operations = 0
    for prompt, output in requests:
        length = prompt + output - 1
        num_bytes += 4 * num_layers * kv_width * sum(range(prompt, length))
        num_operations += 2 * (layer_weights * length + head_weights * output + num_layers * query_width * length**2)
    return float(max(num_bytes / rates.bytes_per_s, num_operations / rates.operations_per_s))


def figures(shape: str, rates: Rates) -> dict[str, float]:
    requests = throughput_lengths()
    return {
        "W1": seconds(shape, [Lengths(128, 256)], rates) / 256 * 1000,
        "W2": sum(request.output for request in requests) / seconds(shape, requests, rates),
        "W3": 8192 / seconds(shape, [Lengths(8192, 1)], rates),
    }


if __name__ == "__main__":
    measured = measure_rates()
    print(json.dumps({"rates": measured._asdict()} | {shape: figures(shape, measured) for shape in COMPARED_SHAPES}))
