"""KV pages in host memory, each with all its layers together, so that a run of them is one copy and one record."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from splitserve.errors import StartupError
from splitserve.runner.memory import GIB, device_memory
from splitserve.runner.regions import host_bytes_for
from splitserve.runner.streams import beside_the_steps

BATCH_BYTES = 64 << 20  # of the device's memory, in which pages change their layout; two may be alive each way
MAX_SHARE_OF_FREE_MEMORY = 0.9


class TorchHostPages:
    def __init__(self, groups: Sequence[torch.Tensor], num_pages: int) -> None:
        """`groups` are the pool's, each [layer, page, word]."""
        self.num_pages = num_pages
        self._groups = [group.transpose(0, 1) for group in groups]
        self._device = groups[0].device
        check_host_room(num_pages * sum(each[0].nbytes for each in self._groups), groups)
        self._pages = [_host_pages_like(each[0], num_pages) for each in self._groups]
        is_gpu = self._device.type == "cuda"
        # One each way, since the link carries both at once.
        self._save_stream, self._load_stream = (torch.cuda.Stream(self._device) if is_gpu else None for _ in range(2))

    def save(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None:
        with beside_the_steps(self._save_stream):
            for pool, page_ids, runs in self._batches(page_tables, host_page_ids):
                for run, gathered in zip(runs, pool.index_select(0, page_ids).split(list(map(len, runs))), strict=True):
                    run.copy_(gathered, non_blocking=self._save_stream is not None)

    def load(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None:
        with beside_the_steps(self._load_stream):
            for pool, page_ids, runs in self._batches(page_tables, host_page_ids):
                batch = pool.new_empty(len(page_ids), *pool.shape[1:])
                for run, part in zip(runs, batch.split(list(map(len, runs))), strict=True):
                    part.copy_(run, non_blocking=self._load_stream is not None)
                pool.index_copy_(0, page_ids, batch)

    def view(self, first_page: int, num_pages: int) -> list[memoryview]:
        runs = (pages[first_page : first_page + num_pages] for pages in self._pages)
        return [run.view(-1).view(torch.uint8).numpy().data for run in runs]

    def _batches(
        self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]]:
        """A group's pool as [page, layer, word], some of its pages, and the runs of host pages that go with them."""
        for pool, pages, page_table in zip(self._groups, self._pages, page_tables, strict=True):
            page_ids, size = torch.tensor(page_table, device=self._device), max(BATCH_BYTES // pool[0].nbytes, 1)
            for start in range(0, len(page_ids), size):
                runs = [pages[first:end] for first, end in _runs_of(host_page_ids[start : start + size])]
                yield pool, page_ids[start : start + size], runs


def _runs_of(ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    for _, group in itertools.groupby(enumerate(ids), key=lambda pair: pair[1] - pair[0]):
        run = [each for _, each in group]
        yield run[0], run[-1] + 1


def check_host_room(num_bytes: int, pool: Iterable[torch.Tensor]) -> None:
    num_promised_bytes = sum(group.nbytes for group in pool if group.is_cpu)  # which it takes only as it fills
    free_bytes = max(
        int(MAX_SHARE_OF_FREE_MEMORY * device_memory(torch.device("cpu")).free_bytes) - num_promised_bytes, 0
    )
    if num_bytes > free_bytes:
        raise StartupError(
            f"the host's KV tier would take {num_bytes / GIB:.2f} GiB, and only {free_bytes / GIB:.2f} are free; "
            "lower --hicache-ratio or set --hicache-size"
        )


def _host_pages_like(page: torch.Tensor, num_pages: int) -> torch.Tensor:
    try:
        memory = host_bytes_for(page.device, num_pages * page.nbytes)
    except StartupError as error:
        raise StartupError(f"the host's KV tier: {error}; lower --hicache-ratio or set --hicache-size") from None
    return memory.view(page.dtype).view(num_pages, *page.shape)
