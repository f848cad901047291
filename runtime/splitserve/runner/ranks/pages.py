"""The pools of an engine's ranks as one, whose pages are laid out as a single process would have them.

So a peer or a store sees no trace of the engine's shape, and any two shapes can exchange KV. The price is that all
of it passes through the leader's host memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from splitserve.runner.host_pages import BATCH_BYTES, check_host_room
from splitserve.runner.kv_pool import Holding, KvPool
from splitserve.runner.ranks.crew import Line
from splitserve.runner.ranks.orders import Answer, CopyPages
from splitserve.transfer.memory import Landing

Bytes = npt.NDArray[np.uint8]


class JoinedPools:
    is_on_gpu = False

    def __init__(
        self, pool: KvPool, holdings: Mapping[int, Sequence[Holding]], line: Line, num_retired_steps: Callable[[], int]
    ) -> None:
        """`holdings` has each rank's, by group."""
        self._pool, self._line, self._num_retired_steps = pool, line, num_retired_steps
        self._own_rank = line.member.rank
        ranks = [*line.wires, self._own_rank]  # the leader copies last, while the others are at it
        self._holders = [
            {rank: holdings[rank][group] for rank in ranks if holdings[rank][group].layers}
            for group in range(len(pool.groups))
        ]

    def read_pages(self, group: int, page_ids: Sequence[int]) -> list[memoryview]:
        return [_flat(self.gather(group, page_ids))]

    def land_pages(self, group: int, page_ids: Sequence[int]) -> Landing:
        pages = self.empty(group, len(page_ids))
        return Landing([_flat(pages)], lambda: self.scatter(group, page_ids, pages))

    def open_window(self, num_bytes: int) -> "JoinedWindow":
        return JoinedWindow(self, np.empty(num_bytes, np.uint8))

    def open_host_pages(self, num_pages: int) -> "JoinedHostPages":
        groups = range(len(self._holders))
        check_host_room(
            num_pages * sum(each.page_bytes for each in self._pool.whole_groups), map(self._pool.layers_of, groups)
        )
        return JoinedHostPages(self, [self.empty(group, num_pages) for group in groups], num_pages)

    def empty(self, group: int, num_pages: int) -> Bytes:
        """[page, layer, keys or values, head, byte]."""
        whole = self._pool.whole_groups[group]
        shape = whole.kind.page_shape(self._pool.page_size)
        num_sides = shape[0] if len(shape) == 4 else 1
        head_bytes = shape[-2] * shape[-1] * self._pool.dtype.itemsize
        return np.empty((num_pages, whole.num_layers, num_sides, whole.kind.num_kv_heads, head_bytes), np.uint8)

    def gather(self, group: int, page_ids: Sequence[int]) -> Bytes:
        pages, order = self.empty(group, len(page_ids)), self._order(group, page_ids, writes=False)
        sources = {holding: rank for rank, holding in self._holders[group].items()}  # one of each set of replicas
        wires = {holding: self._line.wires[rank] for holding, rank in sources.items() if rank != self._own_rank}
        with self._line.lock:
            for wire in wires.values():
                wire.send(order)
            for holding in sources:
                shape = len(pages), len(holding.layers), pages.shape[2], holding.num_heads, pages.shape[4]
                if holding in wires:
                    wires[holding].receive(Answer)
                    wires[holding].receive_into([_flat(part := np.empty(shape, np.uint8))])
                else:
                    part = np.frombuffer(b"".join(self._pool.read_pages(group, page_ids)), np.uint8).reshape(shape)
                pages[_place_of(holding)] = part
        return pages

    def scatter(self, group: int, page_ids: Sequence[int], pages: Bytes) -> None:
        order, wires = self._order(group, page_ids, writes=True), self._line.wires
        with self._line.lock:
            for rank, holding in self._holders[group].items():
                part = _flat(np.ascontiguousarray(pages[_place_of(holding)]))
                if rank in wires:
                    wires[rank].send(order, [part])
                else:
                    _land(part, self._pool.land_pages(group, page_ids))
            for rank in self._holders[group].keys() & wires.keys():
                wires[rank].receive(Answer)

    def _order(self, group: int, page_ids: Sequence[int], *, writes: bool) -> CopyPages:
        return CopyPages(group, list(page_ids), writes, self._num_retired_steps())


@dataclass(frozen=True)
class JoinedWindow:
    """Laid out and summed as a `PoolWindow` is."""

    pools: JoinedPools
    buffer: Bytes
    gpu_id = None

    @property
    def address(self) -> int:
        return self.buffer.ctypes.data

    @property
    def num_bytes(self) -> int:
        return self.buffer.nbytes

    def stage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        batch = self._batch(group, len(page_ids), offset)
        batch[:] = self.pools.gather(group, page_ids).swapaxes(0, 1)
        return _checksum(batch)

    def unstage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        batch = self._batch(group, len(page_ids), offset)
        self.pools.scatter(group, page_ids, batch.swapaxes(0, 1))
        return _checksum(batch)

    def _batch(self, group: int, num_pages: int, offset: int) -> Bytes:
        like = self.pools.empty(group, num_pages).swapaxes(0, 1)
        return self.buffer[offset : offset + like.nbytes].reshape(like.shape)


@dataclass(frozen=True)
class JoinedHostPages:
    pools: JoinedPools
    groups: list[Bytes]
    num_pages: int

    def save(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None:
        for group, batch in self._batches(len(host_page_ids)):
            self.groups[group][list(host_page_ids[batch])] = self.pools.gather(group, page_tables[group][batch])

    def load(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None:
        for group, batch in self._batches(len(host_page_ids)):
            self.pools.scatter(group, page_tables[group][batch], self.groups[group][list(host_page_ids[batch])])

    def view(self, first_page: int, num_pages: int) -> list[memoryview]:
        return [_flat(pages[first_page : first_page + num_pages]) for pages in self.groups]

    def _batches(self, num_pages: int) -> Iterator[tuple[int, slice]]:
        for group, pages in enumerate(self.groups):
            size = max(BATCH_BYTES // pages[0].nbytes, 1)
            yield from ((group, slice(start, start + size)) for start in range(0, num_pages, size))


def _place_of(holding: Holding) -> Any:
    return np.s_[:, list(holding.layers), :, holding.first_head : holding.first_head + holding.num_heads]


def _flat(pages: Bytes) -> memoryview:
    return pages.reshape(-1).data


def _land(data: memoryview, landing: Landing) -> None:
    for piece in landing.pieces:
        piece[:], data = data[: len(piece)], data[len(piece) :]
    landing.finish()


def _checksum(batch: Bytes) -> int:
    return int(batch.reshape(-1).view(np.int32 if batch[0, 0].nbytes % 8 else np.int64).sum(dtype=np.int64))
