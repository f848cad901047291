"""Memory straight from the CUDA driver: regions of a GPU, and pinned host memory of any size."""

import contextlib
import mmap
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.runner.memory import GIB, device_memory

NUM_FAULTING_THREADS = 8


class CudaRegion:
    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self._device = device
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (self._kind, self._access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = device.index
        finest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        (unit,) = _call(device, driver.cuMemGetAllocationGranularity, self._kind, finest)
        self._size = -(-num_bytes // unit) * unit
        self._address = int(_call(device, driver.cuMemAddressReserve, self._size, unit, 0, 0)[0])
        torch.cuda.empty_cache()  # the driver cannot take what torch has merely cached
        self.map()
        interface = {"shape": (num_bytes,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        self.data = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=device)
        self._copy: Tensor | None = None

    def set_aside(self) -> Tensor:
        """Its host memory stays for the next time, since pinning takes several times as long as copying."""
        if self._copy is None:
            self._copy = pinned_bytes(len(self.data), self._device)
        return self._copy.copy_(self.data)

    def unmap(self) -> None:
        torch.cuda.synchronize(self._device)
        _call(self._device, driver.cuMemUnmap, self._address, self._size)

    def map(self) -> None:
        (memory,) = _call(self._device, driver.cuMemCreate, self._size, self._kind, 0)
        try:
            _call(self._device, driver.cuMemMap, self._address, self._size, 0, memory, 0)
        finally:
            _call(self._device, driver.cuMemRelease, memory)  # it now lasts as long as its mapping
        try:
            _call(self._device, driver.cuMemSetAccess, self._address, self._size, [self._access], 1)
        except RuntimeError:
            self.unmap()
            raise


class _PinnedPages(mmap.mmap):
    """Left registered, its addresses would lead later copies to these pages, whatever lies there by then."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            driver.cuMemHostUnregister(self.address)


def pinned_bytes(num_bytes: int, device: torch.device) -> Tensor:
    """torch's own pinned allocator would round the size up to a power of two."""
    if num_bytes > (free_bytes := device_memory(torch.device("cpu")).free_bytes):
        raise StartupError(f"cannot pin {num_bytes / GIB:.2f} GiB of host memory, as {free_bytes / GIB:.2f} are free")
    pages = _PinnedPages(-1, num_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(pages, dtype=torch.uint8)
    with ThreadPoolExecutor(NUM_FAULTING_THREADS) as threads:  # the driver would bring the pages in on one
        list(threads.map(Tensor.zero_, data[:: mmap.PAGESIZE].chunk(NUM_FAULTING_THREADS)))
    try:
        _call(device, driver.cuMemHostRegister, data.data_ptr(), num_bytes, 0)
    except RuntimeError as error:
        raise StartupError(f"cannot pin {num_bytes / GIB:.2f} GiB of host memory: {error}") from None
    pages.address = data.data_ptr()
    return data


def _call(device: torch.device, function: Any, *arguments: Any) -> list[Any]:
    torch.cuda.current_stream(device).synchronize()  # which makes torch's context this thread's, if it was not
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        is_full = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (torch.OutOfMemoryError if is_full else RuntimeError)(f"{function.__name__} gave {status.name}")
    return list(results)
