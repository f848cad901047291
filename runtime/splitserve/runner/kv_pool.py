"""The memory of the KV pages, for attention layers and for transfers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from splitserve.cache.groups import CacheGroup, CacheKind
from splitserve.layers.attention import CachingLayer, caching_layers
from splitserve.layers.context import LayerCache
from splitserve.runner.host_pages import TorchHostPages
from splitserve.runner.streams import beside_the_steps
from splitserve.transfer.memory import Landing
from splitserve_kernels.fp8_cache_twin import indexable

# Part of the KV fingerprint. A page travels as [layer, then as `CacheKind.page_shape` says].
PAGE_LAYOUT_VERSION = 1
FP8_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}  # by --kv-cache-dtype


def layers_by_kind(model: nn.Module) -> dict[CacheKind, list[CachingLayer]]:
    """By their undivided kinds, and with those of other stages. Those with a window come last."""
    layers: dict[CacheKind, list[CachingLayer]] = defaultdict(list)
    for layer in caching_layers(model):
        layers[layer.whole_kind].append(layer)
    return dict(sorted(layers.items(), key=lambda item: item[0].window))


def bytes_per_page(model: nn.Module, page_size: int, dtype: torch.dtype) -> list[int]:
    """Per group, on this rank."""
    return [
        sum(math.prod(layer.cache_kind.page_shape(page_size)) for layer in layers if layer.is_here) * dtype.itemsize
        for layers in layers_by_kind(model).values()
    ]


class Holding(NamedTuple):
    """What one rank has of a group's pages."""

    layers: tuple[int, ...]
    first_head: int
    num_heads: int


class KvPool:
    """Pages start uninitialised, so on the CPU they take memory only once they are used."""

    def __init__(
        self,
        model: nn.Module,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        num_sliding_pages: int = 0,
        empty: Callable[..., torch.Tensor] = torch.empty,
    ) -> None:
        """With `num_sliding_pages`, the last group has that many, and slides."""
        groups: list[CacheGroup] = []
        self._memory: list[torch.Tensor] = []  # per group, [layer, page, ...]
        self.caches: dict[nn.Module, LayerCache] = {}
        by_kind = layers_by_kind(model)
        self.planners = [layers[0].plan for layers in by_kind.values()]
        self.holdings: list[Holding] = []
        whole_groups: list[CacheGroup] = []
        for whole_kind, all_layers in by_kind.items():
            kind, held = all_layers[0].cache_kind, {i: layer for i, layer in enumerate(all_layers) if layer.is_here}
            layers, make = list(held.values()), empty if held else torch.empty
            slides = num_sliding_pages > 0 and len(groups) == len(by_kind) - 1
            count = num_sliding_pages if slides else num_pages
            memory = make(len(layers), count, *kind.page_shape(page_size), dtype=dtype, device=device)
            self.caches |= {layer: LayerCache(len(groups), pages) for layer, pages in zip(layers, memory, strict=True)}
            self._memory.append(memory)
            groups.append(CacheGroup(kind, len(layers), count, memory[:, 0].nbytes, slides))
            page_bytes = len(all_layers) * math.prod(whole_kind.page_shape(page_size)) * dtype.itemsize
            whole_groups.append(replace(groups[-1], kind=whole_kind, num_layers=len(all_layers), page_bytes=page_bytes))
            self.holdings.append(Holding(tuple(held), all_layers[0].first_head, kind.num_kv_heads))
        self.groups = tuple(groups)
        self.whole_groups = tuple(whole_groups)  # of all the engine's ranks together
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self._transfer_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def layers_of(self, group: int) -> torch.Tensor:
        """[layer, page, ...]."""
        return self._memory[group]

    def read_pages(self, group: int, page_ids: Sequence[int]) -> list[memoryview]:
        if self.device.type == "cpu":
            return self._views(group, page_ids)
        with beside_the_steps(self._transfer_stream):
            pages = self._pages(group)[torch.tensor(page_ids, device=self.device)].contiguous()
            on_host = pages.to("cpu", non_blocking=self.is_on_gpu)
        return [_bytes_of(on_host)]

    def land_pages(self, group: int, page_ids: Sequence[int]) -> Landing:
        if self.device.type == "cpu":
            return Landing(self._views(group, page_ids), lambda: None)
        pages = self._pages(group)
        on_host = torch.empty(len(page_ids), *pages.shape[1:], dtype=pages.dtype, pin_memory=self.is_on_gpu)

        def finish() -> None:
            with beside_the_steps(self._transfer_stream):
                pages[torch.tensor(page_ids, device=self.device)] = on_host.to(self.device)

        return Landing([_bytes_of(on_host)], finish)

    def open_window(self, num_bytes: int) -> "PoolWindow":
        if self.is_on_gpu:
            torch.cuda.empty_cache()  # or it could land in a larger block, all of which a peer would map
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        return PoolWindow(buffer, [_as_words(memory) for memory in self._memory], self._transfer_stream)

    def open_host_pages(self, num_pages: int) -> TorchHostPages:
        return TorchHostPages([_as_words(memory) for memory in self._memory], num_pages)

    def _pages(self, group: int) -> torch.Tensor:
        return indexable(self._memory[group]).transpose(0, 1)

    def _views(self, group: int, page_ids: Sequence[int]) -> list[memoryview]:
        """Of each layer of each page, in host memory."""
        memory, size = _bytes_of(self._memory[group]), self._memory[group][0, 0].nbytes
        layer_starts = range(0, len(memory), self._memory[group][0].nbytes)
        return [memory[start + page * size : start + (page + 1) * size] for page in page_ids for start in layer_starts]


@dataclass(frozen=True)
class PoolWindow:
    """A batch lies in it as [layer, page, word], and its checksum is the wrapping sum of its words."""

    buffer: torch.Tensor
    groups: list[torch.Tensor]  # of the pool, each [layer, page, word]
    stream: torch.cuda.Stream | None

    @property
    def address(self) -> int:
        return self.buffer.data_ptr()

    @property
    def num_bytes(self) -> int:
        return self.buffer.nbytes

    @property
    def gpu_id(self) -> int | None:
        return self.buffer.device.index if self.buffer.is_cuda else None

    def stage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        batch = self._batch(group, len(page_ids), offset)
        with beside_the_steps(self.stream):
            torch.index_select(self.groups[group], 1, torch.tensor(page_ids, device=batch.device), out=batch)
            return int(batch.sum())

    def unstage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        batch = self._batch(group, len(page_ids), offset)
        with beside_the_steps(self.stream):
            self.groups[group].index_copy_(1, torch.tensor(page_ids, device=batch.device), batch)
            return int(batch.sum())

    def _batch(self, group: int, num_pages: int, offset: int) -> torch.Tensor:
        num_layers, _, num_words = self.groups[group].shape
        words = self.buffer[offset:].view(self.groups[group].dtype)
        return words[: num_layers * num_pages * num_words].view(num_layers, num_pages, num_words)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _as_words(memory: torch.Tensor) -> torch.Tensor:
    """The widest that fit, as copying by index costs the same for each element."""
    pages = memory.flatten(2)
    return pages.view(torch.int32 if pages[0, 0].nbytes % 8 else torch.int64)
