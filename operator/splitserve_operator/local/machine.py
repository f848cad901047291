"""This machine's cores, memory and GPUs, shared between the workers that would each have had a pod."""

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass

from splitserve.errors import StartupError

# What all workers together may take of a device's memory, when the resource does not say.
_CPU_MEMORY_FRACTION = 0.5
_GPU_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class Share:
    num_threads: int
    gpu_id: int
    memory_fraction: float


@dataclass(frozen=True)
class Machine:
    num_cores: int
    num_gpus: int

    @classmethod
    def detect(cls) -> "Machine":
        num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(num_cores, _count_gpus())

    def share(self, index: int, num_workers: int, *, on_gpu: bool, memory_fraction: float | None) -> Share:
        """Workers take the GPUs in turn, and those on one device split its memory evenly."""
        num_devices = self.num_gpus if on_gpu and self.num_gpus else 1
        num_sharers = len(range(index % num_devices, num_workers, num_devices))
        whole = memory_fraction or (_GPU_MEMORY_FRACTION if on_gpu and self.num_gpus else _CPU_MEMORY_FRACTION)
        return Share(max(1, self.num_cores // num_workers), index % num_devices, whole / num_sharers)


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
