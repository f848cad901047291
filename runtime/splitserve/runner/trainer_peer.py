"""The process that is an engine's rank in a trainer's group. It writes what is broadcast into safetensors files.

It reads lines of JSON from a socket: its `Membership`, then for each update a byte with a file attached, and a list of
`Announced`. It answers the first, and each tensor, with a line that is empty or says what went wrong.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import IO, Any, NoReturn

import msgspec
import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from splitserve.protocol.trainer import ITEM_BYTES, Announced, Membership

STORED_TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
PATIENCE = timedelta(days=1)  # the engine keeps the deadlines, and ends this process at one


class Group:
    def __init__(self, member: Membership, gpu_id: int) -> None:
        is_nccl, name = member.backend == "nccl", member.group_name
        if is_nccl and not (distributed.is_nccl_available() and torch.cuda.is_available()):
            raise ValueError("backend: nccl needs an NVIDIA GPU; use gloo")
        self._device = torch.device("cuda", gpu_id) if is_nccl else torch.device("cpu")
        store: Store = TCPStore(member.host, member.port, member.world_size, False, PATIENCE)
        # Trainers put the first before their keys, and torch the others.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = PrefixStore(prefix, store)
        if is_nccl:
            torch.cuda.set_device(self._device)
        backend: Any = distributed.ProcessGroupNCCL if is_nccl else distributed.ProcessGroupGloo
        self._backend = backend(store, member.rank, member.world_size, timeout=PATIENCE)

    def receive(self, announced: Announced) -> torch.Tensor:
        # gloo lets a broadcast be shorter than announced. What it leaves of this then fails the weights' checks.
        tensor = torch.full(announced.shape, torch.nan, dtype=getattr(torch, announced.dtype), device=self._device)
        options = distributed.BroadcastOptions()
        options.rootRank = 0
        self._backend.broadcast([tensor], options).wait()
        return tensor.cpu()


def write_header(file: IO[bytes], tensors: Sequence[Announced]) -> dict[str, int]:
    """Returns where each tensor's bytes go. Wider types come first, so that all are aligned."""
    entries, starts, end = {}, {}, 0
    for each in sorted(tensors, key=lambda each: -ITEM_BYTES[each.dtype]):
        starts[each.name], end = end, end + each.nbytes
        offsets = [starts[each.name], end]
        entries[each.name] = {"dtype": STORED_TYPES[each.dtype], "shape": each.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    return {name: file.tell() + start for name, start in starts.items()}


def serve(engine: socket.socket, gpu_id: int) -> None:
    lines = engine.makefile("rb")  # nothing follows a line until it is answered, so this never reads past one
    group = Group(msgspec.json.decode(lines.readline(), type=Membership), gpu_id)
    engine.sendall(b"\n")
    while descriptors := socket.recv_fds(engine, 1, 1)[1]:
        tensors = msgspec.json.decode(lines.readline(), type=list[Announced])
        with os.fdopen(descriptors[0], "wb") as file:
            starts = write_header(file, tensors)
            for announced in tensors:
                file.seek(starts[announced.name])
                file.write(group.receive(announced).view(-1).view(torch.uint8).numpy().data)
                file.flush()
                engine.sendall(b"\n")
        torch.cuda.empty_cache()


def main(socket_fd: int, gpu_id: int) -> NoReturn:
    threading.Thread(target=_follow_engine, daemon=True).start()
    engine = socket.socket(fileno=socket_fd)
    try:
        serve(engine, gpu_id)
    except Exception as error:
        engine.sendall(f"{str(error).partition(chr(10))[0][:500] or type(error).__name__}\n".encode())
    finally:
        os._exit(0)  # an orderly exit would wait for the other ranks


def _follow_engine() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
