"""Gives a device's memory back for a while, by tag. CUDA graphs stay valid, because no address changes."""

from collections.abc import Collection

import torch
from torch import Tensor, UntypedStorage

from splitserve.errors import StartupError
from splitserve.protocol.calls import MemoryTag
from splitserve.runner.memory import GIB, device_memory
from splitserve.runner.regions import Region, open_region


class MemorySaver:
    """A change that raises `StartupError` has changed nothing. No step or copy may be in flight during one."""

    def __init__(self, device: torch.device) -> None:
        self.released: frozenset[MemoryTag] = frozenset()
        self.step_bytes = 0  # that steps need besides the regions
        self.copies: dict[UntypedStorage, Tensor] = {}  # of released weights, by their regions' storages
        self._device = device
        self._regions: dict[MemoryTag, list[Region]] = {"kv_cache": [], "weights": []}

    def allocate(self, tag: MemoryTag, num_bytes: int) -> Tensor:
        self._regions[tag].append(open_region(num_bytes, self._device))
        return self._regions[tag][-1].data

    def release(self, tags: Collection[MemoryTag]) -> None:
        """KV is lost, and weights are not."""
        new_tags = set(tags) - self.released
        if "weights" in new_tags:
            self.copies = {region.data.untyped_storage(): region.set_aside() for region in self._regions["weights"]}
        for region in self._regions_of(new_tags):
            region.unmap()
        self.released |= new_tags
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def resume(self, tags: Collection[MemoryTag]) -> None:
        if not (new_tags := self.released & set(tags)):
            return
        regions = self._regions_of(new_tags)
        # An engine that woke with no room for a step would end at its first long prompt.
        num_bytes = sum(len(region.data) for region in regions) + self.step_bytes * (new_tags == self.released)
        if num_bytes > (free_bytes := device_memory(self._device).free_bytes) or not _map_all(regions):
            raise StartupError(
                f"resuming takes {num_bytes / GIB:.2f} GiB, and {free_bytes / GIB:.2f} are free on {self._device}; "
                "have the other process free more, then try again"
            )
        if "weights" in new_tags:
            for region in self._regions["weights"]:
                region.data.copy_(self.copies.pop(region.data.untyped_storage()))
        self.released -= new_tags

    def _regions_of(self, tags: Collection[MemoryTag]) -> list[Region]:
        return [region for tag in tags for region in self._regions[tag]]


def _map_all(regions: list[Region]) -> bool:
    """Or none, if another process has just taken the memory."""
    for index, region in enumerate(regions):
        try:
            region.map()
        except torch.OutOfMemoryError:
            for mapped in regions[:index]:
                mapped.unmap()
            return False
    return True
