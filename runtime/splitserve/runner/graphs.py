"""CUDA graphs of whole steps, sampling included. A step replays the smallest graph that has room for it."""

import contextlib
import functools
import gc
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from splitserve.errors import StartupError
from splitserve.progress import tracked
from splitserve.runner.forward import Lend
from splitserve.runner.layout import StepLayout, StepSize
from splitserve.runner.staging import Integers, staged
from splitserve_kernels.operands import Entries

MIXED_TOKEN_COUNTS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 1792, 2040)
# Every prefill that a graph has room for costs it empty programs in each layer.
MAX_GRAPHED_PREFILLS = 8
# Past this many weights x tokens in a layer, the GPU takes longer over the layer than Python takes to launch it. Then
# a graph would save nothing, and its padding would cost.
LAUNCH_BOUND_WORK = 1.2e11


class Lendable(Protocol):
    def lent(self, lend: Lend) -> Self: ...


Midway = TypeVar("Midway", bound=Lendable)
Outcome = TypeVar("Outcome", covariant=True)


class Halves(Protocol[Midway, Outcome]):
    """A kind of step. Rows that need more than a plain draw get that between its halves."""

    @property
    def device(self) -> torch.device: ...

    def compute(self, entries: Entries) -> Midway: ...

    def finish(self, midway: Midway, /) -> Outcome: ...


def decode_batch_sizes(largest: int) -> list[int]:
    return sorted(
        {size for size in (1, 2, 4, *range(8, 256, 8), *range(256, largest, 32)) if size < largest} | {largest}
    )


def graph_sizes(batch_sizes: Sequence[int], max_mixed_tokens: int) -> list[StepSize]:
    """A graph for each batch of decodes, and for small steps with prefills in them."""
    sizes = [StepSize(size, size, size, 0) for size in batch_sizes]
    for num_tokens in (count for count in MIXED_TOKEN_COUNTS if count <= max_mixed_tokens):
        num_entries = min(num_tokens, max(batch_sizes))
        sizes.append(StepSize(num_tokens, num_entries, num_entries, MAX_GRAPHED_PREFILLS))
    return sizes


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, memory_pool: "torch.cuda._POOL_HANDLE") -> Iterator[None]:
    """Like `torch.cuda.graph`, less the garbage collection with which that starts each capture."""
    gc.disable()  # collecting an older graph would be a CUDA call that breaks the capture
    graph.capture_begin(memory_pool)
    try:
        yield
    finally:
        gc.enable()
        graph.capture_end()


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view that leaves the memory free for later captures. A graph's pool keeps it mapped all the same."""
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape)


class StepGraph(Generic[Midway, Outcome]):
    """The two halves of a step. Their results hold until the next step, since all graphs share their memory."""

    def __init__(self, halves: Halves[Midway, Outcome], size: StepSize, memory_pool: "torch.cuda._POOL_HANDLE") -> None:
        self.size = size
        # All zeros is a step of nothing but padding, which changes no row and no page.
        self._host_words: Integers = np.zeros(size.num_row_words + size.num_entries + 1, np.int32)
        self._words = torch.from_numpy(self._host_words).to(halves.device)
        self._compute, self._finish = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        entries = size.entries(self._words)
        halves.finish(halves.compute(entries))  # what compiles or allocates on first use must not do so in the capture
        with capturing(self._compute, memory_pool):
            midway = halves.compute(entries)
        with capturing(self._finish, memory_pool):
            self._outcome = halves.finish(midway)
        self._midway = midway.lent(_borrowed)
        self._compute.replay()  # the first replay uploads a graph
        self._finish.replay()

    def compute(self, layout: StepLayout) -> Midway:
        words = layout.words(self.size)
        if not np.array_equal(words, self._host_words):
            self._host_words = words
            self._words.copy_(staged(words, self._words.device), non_blocking=True)
        self._compute.replay()
        return self._midway

    def finish(self) -> Outcome:
        self._finish.replay()
        return self._outcome


class StepGraphs(Generic[Midway, Outcome]):
    def __init__(self, graphs: Iterable[StepGraph[Midway, Outcome]] = ()) -> None:
        self._graphs = sorted(graphs, key=lambda graph: (graph.size.num_prefills, graph.size))
        self.find = functools.lru_cache(maxsize=1024)(self._find)

    @classmethod
    def capture(cls, halves: Halves[Midway, Outcome], sizes: Sequence[StepSize]) -> Self:
        memory_pool, graphs = torch.cuda.graph_pool_handle(), []
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # The smaller ones then fit in the memory of the larger.
            for size in tracked(f"Capturing {len(sizes)} CUDA graphs", sorted(sizes, reverse=True)):
                try:
                    graphs.append(StepGraph(halves, size, memory_pool))
                except RuntimeError as error:
                    raise StartupError(
                        f"cannot capture the CUDA graph for {size.num_entries} requests: {str(error).splitlines()[0]}; "
                        "lower --cuda-graph-max-bs or --mem-fraction-static, or pass --disable-cuda-graph"
                    ) from error
        torch.cuda.synchronize()
        return cls(graphs)

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def batch_sizes(self) -> list[int]:
        """Of the graphs that only decode."""
        return [graph.size.num_entries for graph in self._graphs if not graph.size.num_prefills]

    def _find(self, step: StepSize) -> StepGraph[Midway, Outcome] | None:
        candidates = (graph for graph in self._graphs if bool(graph.size.num_prefills) == bool(step.num_prefills))
        return next((graph for graph in candidates if graph.size.has_room_for(step)), None)
