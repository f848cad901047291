"""This machine's cores, memory and GPUs, shared between the workers that would each have had a pod."""

import os
import shutil
import socket
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.errors import StartupError

# What all workers together may take of a device's memory, when the resource does not say.
_CPU_MEMORY_FRACTION = 0.5
_GPU_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class Share:
    """Of each rank of one worker."""

    num_threads: int
    gpu_id: int  # of the first
    gpu_id_step: int
    memory_fraction: float


@dataclass(frozen=True)
class Machine:
    num_cores: int
    num_gpus: int

    @classmethod
    def detect(cls) -> "Machine":
        num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(num_cores, _count_gpus())

    def share(self, index: int, sizes: Sequence[int], *, on_gpu: bool, memory_fraction: float | None) -> Share:
        """`sizes` has each worker's number of ranks. Those on one device split its memory evenly."""
        devices = _deal(sizes, self.num_gpus if on_gpu and self.num_gpus else 1)
        num_sharers, own = Counter(device for each in devices for device in each), devices[index]
        whole = memory_fraction or (_GPU_MEMORY_FRACTION if on_gpu and self.num_gpus else _CPU_MEMORY_FRACTION)
        step = int(len(set(own)) == len(own))
        return Share(max(1, self.num_cores // sum(sizes)), own[0], step, whole / max(num_sharers[each] for each in own))


def _deal(sizes: Sequence[int], num_devices: int) -> list[list[int]]:
    """Workers take the devices in turn, a row of them each. One with more ranks than there are devices takes one."""
    devices, first = [], 0
    for size in sizes:
        width = size if size <= num_devices else 1
        first = first if first + width <= num_devices else 0
        devices.append([first + rank % width for rank in range(size)])
        first += width
    return devices


def claim_port(port: int = 0) -> int:
    """`port` if it is free on loopback, and any free port for 0."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise StartupError(f"--port: cannot listen on {port}: {error.strerror}; choose another") from None
        return int(probe.getsockname()[1])


def _count_gpus() -> int:
    """Asks the driver, since importing torch would cost this process seconds and hundreds of megabytes."""
    if not (nvidia_smi := shutil.which("nvidia-smi")):
        return 0
    try:
        listing = subprocess.run([nvidia_smi, "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    num_gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return min(num_gpus, sum(entry.strip() not in ("", "-1") for entry in visible.split(",")))
    return num_gpus
