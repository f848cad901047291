"""The memory of the KV pages, for attention layers and for transfers."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from splitserve.cache.groups import CacheGroup, CacheKind
from splitserve.layers.attention import Attention
from splitserve.layers.context import LayerCache

# Part of the KV fingerprint. A page travels as [layer, then as `CacheKind.page_shape` says].
PAGE_LAYOUT_VERSION = 1


def layers_by_kind(model: nn.Module) -> dict[CacheKind, list[Attention]]:
    layers: dict[CacheKind, list[Attention]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, Attention):
            layers[module.cache_kind].append(module)
    return layers


def bytes_per_page(model: nn.Module, page_size: int, dtype: torch.dtype) -> int:
    """Of one page in every group."""
    num_values = sum(
        len(layers) * math.prod(kind.page_shape(page_size)) for kind, layers in layers_by_kind(model).items()
    )
    return num_values * dtype.itemsize


class KvPool:
    """Pages start uninitialised, so on the CPU they take memory only once they are used."""

    def __init__(self, model: nn.Module, num_pages: int, page_size: int, dtype: torch.dtype, device: torch.device):
        groups: list[CacheGroup] = []
        self._memory: list[torch.Tensor] = []  # per group, [layer, page, ...]
        self.caches: dict[nn.Module, LayerCache] = {}
        for kind, layers in layers_by_kind(model).items():
            memory = torch.empty(len(layers), num_pages, *kind.page_shape(page_size), dtype=dtype, device=device)
            self.caches |= {layer: LayerCache(len(groups), pages) for layer, pages in zip(layers, memory, strict=True)}
            self._memory.append(memory)
            groups.append(CacheGroup(kind, len(layers), num_pages, page_bytes=memory[:, 0].nbytes))
        self.groups = tuple(groups)
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self._transfer_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read_pages(self, group: int, page_ids: Sequence[int]) -> memoryview:
        with self._beside_the_steps():
            pages = self._pages(group)[torch.tensor(page_ids, device=self.device)].contiguous()
            on_host = pages.to("cpu", non_blocking=self._transfer_stream is not None)
        return on_host.view(-1).view(torch.uint8).numpy().data

    def write_pages(self, group: int, page_ids: Sequence[int], data: memoryview) -> None:
        pages = self._pages(group)
        received = torch.frombuffer(data, dtype=pages.dtype).view(len(page_ids), *pages.shape[1:])
        with self._beside_the_steps():
            pages[torch.tensor(page_ids, device=self.device)] = received.to(self.device)

    def _pages(self, group: int) -> torch.Tensor:
        return self._memory[group].transpose(0, 1)

    @contextlib.contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        """Run copies that neither wait for the steps in flight nor hold them up, and are done on leaving."""
        if self._transfer_stream is None:
            yield
            return
        with torch.cuda.stream(self._transfer_stream):
            yield
        self._transfer_stream.synchronize()
