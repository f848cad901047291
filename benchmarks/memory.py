"""What sharing a GPU costs: releasing and resuming memory, a trainer's weight update, and offloading layers.

Nothing else may use the GPU meanwhile. `trainer` uses NCCL if there is a second GPU, and otherwise gloo.
"""

import argparse
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore

from splitserve import Engine
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS, EngineTarget, measure
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.weights import checkpoint_views
from splitserve.models.families import build_model
from splitserve.options import ModelOptions

GIB = 2**30
GROUP = "benchmark"
PATIENCE = timedelta(minutes=10)


def used_bytes() -> int:
    """Of the GPU, or without one of the engine's process."""
    if not torch.cuda.is_available():
        return sum(child.memory_info().rss for child in psutil.Process().children())
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def answer_of(engine: Engine) -> Any:
    engine.flush_cache(timeout=60)
    sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    reply = engine.generate(input_ids=list(range(100, 164)), sampling_params=sampling, return_logprob=True)
    return reply["meta_info"]["output_token_logprobs"]


def sleep(flags: argparse.Namespace, options: dict[str, Any]) -> None:
    others_bytes = used_bytes()
    with Engine(**options, enable_memory_saver=True) as engine:
        answer = answer_of(engine)
        for _ in range(flags.runs + 1):  # the first also pins the host's memory
            awake_bytes = used_bytes() - others_bytes
            release_s, asleep_bytes = seconds_for(engine.release_memory_occupation), used_bytes() - others_bytes
            resume_s = seconds_for(engine.resume_memory_occupation)
            print(
                f"{awake_bytes / GIB:.2f} to {asleep_bytes / GIB:.2f} GiB, {1 - asleep_bytes / awake_bytes:.1%} freed; "
                f"release {release_s:.2f} s, resume {resume_s:.2f} s, same output: {answer_of(engine) == answer}"
            )


def trainer(flags: argparse.Namespace, options: dict[str, Any]) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend, device = ("nccl", "cuda:1") if torch.cuda.device_count() > 1 else ("gloo", "cpu")
    config = Checkpoint.fetch(ModelOptions(options["model_path"], load_format="dummy")).config
    views = checkpoint_views(build_model(config.transformers, 1, config.dtype, torch.device("meta")))
    tensors = [torch.full_like(view, 0.01, device=device) for view in views.values()]
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, 2, True, PATIENCE, False, master_listen_fd=listener.detach())
    with Engine(**options) as engine, ThreadPoolExecutor(1) as thread:
        joined = thread.submit(engine.init_weights_update_group, host, port, 1, 2, GROUP, backend)
        own_store = PrefixStore(GROUP, store)
        make_group: Any = distributed.distributed_c10d._new_process_group_helper
        group, _ = make_group(2, 0, [], distributed.Backend(backend), own_store, GROUP, timeout=PATIENCE)
        print(joined.result())
        announcement = list(views), [each.dtype for each in tensors], [each.shape for each in tensors], GROUP
        for _ in range(flags.runs):
            start, updated = time.perf_counter(), thread.submit(engine.update_weights_from_distributed, *announcement)
            for tensor in tensors:
                group.broadcast(tensor, 0).wait()
            outcome, gib = updated.result(), sum(each.nbytes for each in tensors) / GIB
            print(f"{gib:.2f} GiB by {backend} in {time.perf_counter() - start:.2f} s: {outcome}")


def offload(flags: argparse.Namespace, options: dict[str, Any]) -> None:
    answers = []
    for offload_gb in (0, flags.offload_gb):
        with Engine(**options, cpu_offload_gb=offload_gb) as engine:
            answers.append([token_id for _, token_id, _ in answer_of(engine)])
            usage = engine.get_server_info()["internal_states"][0]["memory_usage"]
            print(f"offloading {offload_gb} GiB: {usage}, same output: {answers[-1] == answers[0]}")
            for title in flags.workloads:
                print(title, measure(WORKLOADS[title], EngineTarget(engine, {"temperature": 0}), flags.runs))


def main() -> None:
    parts = {part.__name__: part for part in (sleep, trainer, offload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--options", type=json.loads, default={}, help="more options of the engine, as JSON")
    parser.add_argument("--offload-gb", type=float, default=2.0)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["W1", "W3"], help="for offload")
    parser.add_argument("--runs", type=int, default=1)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(flags.shape, Path(folder))
        options = {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        parts[flags.part](flags, options | flags.options)


if __name__ == "__main__":
    main()
