"""How fast the KV of one long prompt moves between two processes, beside a plain copy through a loopback socket.

    python benchmarks/transfer_speed.py --device cpu --transports tcp nixl

The pools, the handoff and the transports are the engine's own. No model runs.
"""

import argparse
import itertools
import multiprocessing
import random
import socket
import statistics
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import get_args

import numpy as np
import torch
from transformers import AutoConfig

from splitserve.bench.shapes import SHAPES
from splitserve.models.families import build_model
from splitserve.options import HandoffOptions
from splitserve.options.groups import TransferBackend
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Handoff, Sampling
from splitserve.protocol.secret import ClusterSecret
from splitserve.runner.kv_pool import KvPool
from splitserve.scheduler.request import Request
from splitserve.scheduler.transfers import Ended, Lease
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.exchange import LocalEnd
from splitserve.transfer.peer import PeerTransfers

PAGE_SIZE = 16
TIMEOUT_S = 120.0
LOOPBACK = "127.0.0.1"

# Takes a room and the sender's port, and returns the bytes that it has moved.
Copy = Callable[[int, int], int]


def plain_copy(arguments: argparse.Namespace, listener: socket.socket, is_sender: bool) -> Copy:
    shape = SHAPES[arguments.model]
    head_dim = shape.get("head_dim") or shape["hidden_size"] // shape["num_attention_heads"]
    buffer = np.ones(4 * arguments.tokens * shape["num_hidden_layers"] * shape["num_key_value_heads"] * head_dim, "B")

    def copy(room: int, port: int) -> int:
        with listener.accept()[0] if is_sender else socket.create_connection((LOOPBACK, port)) as connection:
            connection.sendall(buffer.data) if is_sender else connection.recv_into(buffer.data, 0, socket.MSG_WAITALL)
        return int(buffer.nbytes)

    return copy


def handoff(arguments: argparse.Namespace, listener: socket.socket, is_sender: bool, backend: TransferBackend) -> Copy:
    torch.set_num_threads(1)
    model = build_model(AutoConfig.for_model(**SHAPES[arguments.model]), 1, torch.bfloat16, torch.device("meta"))
    num_pages = arguments.tokens // PAGE_SIZE
    pool = KvPool(model, arguments.pool_factor * num_pages, PAGE_SIZE, torch.bfloat16, torch.device(arguments.device))
    page_ids = random.sample(range(pool.groups[0].num_pages), num_pages)
    for cache in pool.caches.values():
        cache.pages[page_ids] = 1
    info = ModelInfo(
        **dict.fromkeys(("model_path", "model_type", "model_fingerprint", "kv_fingerprint"), ""),  # type: ignore[arg-type]
        architectures=[],
        vocab_size=1,
        context_length=arguments.tokens,
        eos_token_ids=[],
    )
    options, has_event = HandoffOptions(disaggregation_transfer_backend=backend), threading.Event()
    local = LocalEnd.open(info, PageCopier(pool, pool.groups, PAGE_SIZE), options, ClusterSecret(), LOOPBACK)
    transfers = PeerTransfers(local, "prefill" if is_sender else "decode", listener, has_event.set)
    inputs = GenerationRequest(prompt_ids=[0] * arguments.tokens, sampling=Sampling(), max_new_tokens=1)

    def copy(room: int, port: int) -> int:
        side = Handoff(side="send" if is_sender else "receive", room=room, host=LOOPBACK, port=port)
        transfers.look_up(request := Request(b"", Submit(rid="", attempt=0, request=inputs, handoff=side), 0))
        while has_event.wait(TIMEOUT_S):
            has_event.clear()
            for event in transfers.poll():
                if isinstance(event, Ended):
                    assert event.error is None, event.error
                    return len(page_ids) * pool.groups[0].page_bytes
                if is_sender:
                    transfers.store(request, Lease([page_ids], arguments.tokens, next_token_id=0))
                else:
                    transfers.load(request, Lease([page_ids], 0))
        raise TimeoutError

    return copy


def serve(arguments: argparse.Namespace, way: TransferBackend | None, is_sender: bool, orders: Connection) -> None:
    listener = socket.create_server((LOOPBACK, 0))
    copy = handoff(arguments, listener, is_sender, way) if way else plain_copy(arguments, listener, is_sender)
    orders.send(listener.getsockname()[1])
    for room in itertools.count():
        orders.send(copy(room, orders.recv()))


def gigabytes_per_second(arguments: argparse.Namespace, way: TransferBackend | None) -> list[float]:
    context = multiprocessing.get_context("spawn")
    (sender, sender_end), (receiver, receiver_end) = context.Pipe(), context.Pipe()
    ends = [(True, sender_end), (False, receiver_end)]
    processes = [context.Process(target=serve, args=(arguments, way, *end), daemon=True) for end in ends]
    for process, (_, end) in zip(processes, ends, strict=True):
        process.start()
        end.close()
    port, _ = sender.recv(), receiver.recv()
    speeds = []
    for _ in range(1 + arguments.repeats):
        start = time.perf_counter()
        sender.send(port)
        receiver.send(port)
        num_bytes, _ = receiver.recv(), sender.recv()
        speeds.append(num_bytes / (time.perf_counter() - start) / 1e9)
    for process in processes:
        process.kill()
    return sorted(speeds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--pool-factor", type=int, default=2, help="the pool's size, in prompts")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--transports", nargs="+", choices=get_args(TransferBackend), default=["tcp"])
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    for way in (None, *arguments.transports):
        speeds = gigabytes_per_second(arguments, way)
        print(f"{way or 'a plain socket'}: {statistics.median(speeds):.2f} GB/s ({speeds[0]:.2f} to {speeds[-1]:.2f})")


if __name__ == "__main__":
    main()
