"""Where weights and KV reside. With neither --enable-memory-saver nor --cpu-offload-gb, that is left to torch."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from splitserve.errors import StartupError
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.weights import MAX_LOADING_THREADS
from splitserve.models.decoder import Decoder
from splitserve.options import RunnerOptions
from splitserve.runner.memory import GIB, device_memory
from splitserve.runner.memory_saver import MemorySaver
from splitserve.runner.offload import Offload
from splitserve.runner.relocation import parcels_of, tensors_in, view_like

PARCEL_BYTES = GIB // 2
HOST = torch.device("cpu")


class Residence:
    def __init__(self, options: RunnerOptions, device: torch.device) -> None:
        if options.enable_memory_saver and device.type not in ("cuda", "cpu"):
            raise StartupError(f"--enable-memory-saver needs an NVIDIA GPU or the CPU, and the device is {device}")
        self.saver = MemorySaver(device) if options.enable_memory_saver else None
        self._device = device
        self._offload_bytes = math.ceil(options.cpu_offload_gb * GIB)
        self._offload: Offload | None = None

    @property
    def offloaded_bytes(self) -> int:
        return self._offload.saved_bytes if self._offload else 0

    def check_room(self, weight_bytes: int) -> None:
        if self._offload_bytes and self._device.type == "cpu":
            raise StartupError("--cpu-offload-gb: on the CPU, all weights are in host memory already; leave it out")
        needs = {self._device: weight_bytes - self._offload_bytes, HOST: weight_bytes}
        for device in (self._device, HOST) if self._offload_bytes else (self._device,):
            if needs[device] > (free_bytes := device_memory(device).free_bytes):
                raise StartupError(
                    f"the weights take {needs[device] / GIB:.2f} GiB, and only {free_bytes / GIB:.2f} GiB are free "
                    f"on {device}"
                )

    def load(self, checkpoint: Checkpoint) -> tuple[Decoder, str]:
        """`Checkpoint.load`. A model that is to be offloaded may not fit the device, so it is loaded on the host."""
        if not self._offload_bytes:
            model, fingerprint = checkpoint.load(self._device)
            self.adopt(model)
            return model, fingerprint
        with _several_threads():
            model, fingerprint = checkpoint.load(HOST)
            self._offload = Offload(model, self._offload_bytes, self._device, self._allocate_weights)
            self._bring_in(tensors_in(model, without=self._offload.tensors))
        return model, fingerprint

    def adopt(self, holder: nn.Module | dict[str, object]) -> None:
        """Makes its tensors part of the weights that can be released. No graph may have their addresses yet."""
        if self.saver is not None:
            self._bring_in(tensors_in(holder))

    def leave_room(self, step_bytes: int) -> None:
        if self.saver is not None:
            self.saver.step_bytes = step_bytes

    def empty_kv(self, *shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.saver is None:
            return torch.empty(shape, dtype=dtype, device=device)
        return self.saver.allocate("kv_cache", math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def locate(self, weight: Tensor) -> Tensor:
        """Where the values of a weight, or of any view of one, are to be read and changed at present."""
        homes = (self._offload.homes if self._offload else {}) | (self.saver.copies if self.saver else {})
        home = homes.get(weight.untyped_storage())
        return weight if home is None else view_like(weight, home.untyped_storage())

    def _bring_in(self, tensors: Sequence[Tensor]) -> None:
        for parcel in parcels_of(tensors, PARCEL_BYTES):
            memory = self._allocate_weights(parcel.nbytes)
            parcel.move(memory, memory.untyped_storage())

    def _allocate_weights(self, num_bytes: int) -> Tensor:
        if self.saver is None:
            return torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        return self.saver.allocate("weights", num_bytes)


@contextlib.contextmanager
def _several_threads() -> Iterator[None]:
    """An engine on a GPU leaves torch one thread, on which quantizing a model would take minutes."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(max(num_threads, min(MAX_LOADING_THREADS, os.cpu_count() or 1)))
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
