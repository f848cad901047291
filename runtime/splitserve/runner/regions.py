"""A *region* is memory that can be given back to the system while its addresses stay reserved."""

import mmap
import tempfile
from typing import Protocol

import torch
from torch import Tensor

from splitserve.errors import StartupError


class Region(Protocol):
    @property
    def data(self) -> Tensor:
        """Its bytes, which nothing may touch between `unmap` and `map`."""

    def set_aside(self) -> Tensor:
        """A copy of them that takes none of the device's memory. Raises `StartupError` if there is no room."""

    def unmap(self) -> None: ...

    def map(self) -> None:
        """The values are lost. Raises `torch.OutOfMemoryError`."""


class HostRegion:
    def __init__(self, num_bytes: int) -> None:
        self._pages = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(self._pages, dtype=torch.uint8)

    def set_aside(self) -> Tensor:
        """In a file that has no name, and goes with the result."""
        try:
            with tempfile.TemporaryFile() as file:
                file.write(self._pages)
                file.flush()
                return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        except OSError as error:
            raise StartupError(f"cannot keep the weights in a temporary file: {error}; set TMPDIR") from None

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)

    def map(self) -> None:
        """The system brings each page back at its first use."""


def open_region(num_bytes: int, device: torch.device) -> Region:
    if device.type != "cuda":
        return HostRegion(num_bytes)
    from splitserve.runner.cuda_memory import CudaRegion

    return CudaRegion(num_bytes, device)


def host_bytes_for(device: torch.device, num_bytes: int) -> Tensor:
    """Host memory that `device` copies at full speed. Raises `StartupError` if there is none."""
    if device.type != "cuda":
        return HostRegion(num_bytes).data
    from splitserve.runner.cuda_memory import pinned_bytes

    return pinned_bytes(num_bytes, device)
