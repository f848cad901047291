"""Copies cached blocks from the device to the host, when the write policy says so.

A copy holds no page, so it never keeps memory from a request. A cached page does not change until it is evicted: if a
block is still cached when its copy has ended, the copy is sound, and if not, it is thrown away.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from splitserve.cache.kv import Allocation, Attachment, KvCache, TokenIds
from splitserve.cache.pool import PageIds
from splitserve.options.tiers import WritePolicy
from splitserve.transfer.memory import HostPages
from splitserve.transfer.tiers.blocks import Block, Blocks
from splitserve.transfer.tiers.lanes import Lane
from splitserve.transfer.tiers.slots import Entry, HostSlots

logger = logging.getLogger(__name__)

MAX_WRITE_BACK_TOKENS = 65536  # how far ahead of eviction `write_back` copies, unless that is over half of the pool


@dataclass(eq=False, slots=True)
class Resident:
    """A block in the device's cache."""

    block: Block
    page_ids: list[PageIds]  # per group that does not slide
    parent: "Resident | None"
    is_wanted: bool = False  # its copy is waiting for a step
    attachments: Sequence[Attachment | None] = ()  # as of that step

    def all_page_ids(self) -> list[Sequence[int]]:
        sliding = [each.page_id for each in self.attachments if each]
        return [*self.page_ids, sliding] if sliding else [*self.page_ids]

    def lineage(self) -> list["Resident"]:
        """From the beginning of its prefix to itself."""
        residents = [self]
        while parent := residents[-1].parent:
            residents.append(parent)
        return residents[::-1]


class Backups:
    def __init__(
        self,
        cache: KvCache,
        blocks: Blocks,
        slots: HostSlots,
        memory: HostPages,
        lane: Lane,
        policy: WritePolicy,
        on_saved: Callable[[list[Block]], None],
    ) -> None:
        self.blocks = blocks
        self.num_saved = 0
        self.num_copies = 0  # under way
        self._cache = cache
        self._slots = slots
        self._memory = memory
        self._lane = lane
        self._policy = policy
        self._on_saved = on_saved
        # By its last page in the first group. A prefix is evicted from its end, so that page is the first to go.
        self._residents: dict[int, Resident] = {}
        self._wanted: list[Resident] = []
        self._waiting: deque[tuple[int, list[Resident]]] = deque()  # each for a step
        self._swept_at = (0, 0)
        cache.watch(self)

    def on_publish(self, allocation: Allocation, token_ids: TokenIds, first_page: int) -> None:
        size, tables = self.blocks.num_pages, self._cache.cached_pages_of(allocation)
        if first_page // size == len(tables[0]) // size:
            return
        blocks = self.blocks.of(allocation.namespace, token_ids, len(tables[0]) * self._cache.page_size)
        first_block = first_page // size
        last = self._residents[tables[0][first_block * size - 1]] if first_block else None
        residents = []
        for index in range(first_block, len(blocks)):
            last = Resident(blocks[index], [table[index * size : (index + 1) * size] for table in tables], last)
            self._residents[last.page_ids[0][-1]] = last
            residents.append(last)
        self._slots.touch(blocks)
        if self._policy == "write_through":
            self._want(residents)

    def on_evict(self, page_ids: PageIds) -> None:
        for page_id in page_ids:
            self._residents.pop(page_id, None)

    def on_hit(self, page_ids: Sequence[int]) -> None:
        """The host may have evicted these since, or never have got them."""
        if self._policy != "write_back":
            self._want(self._residents_among(page_ids[self.blocks.num_pages - 1 :: self.blocks.num_pages]))

    def on_steps(self, num_planned: int, num_retired: int) -> None:
        if self._policy == "write_back":
            self._sweep()
        for resident in self._wanted:
            resident.attachments = self._cache.attachments(resident.page_ids[0])
        if self._wanted:
            self._waiting.append((num_planned, self._wanted))
            self._wanted = []
        while self._waiting and self._waiting[0][0] <= num_retired:
            self._save(self._waiting.popleft()[1])

    def _sweep(self) -> None:
        """An eviction cannot wait for a copy, so the copy comes before the eviction is due."""
        cache = self._cache
        num_pages = min(cache.num_pages // 2, MAX_WRITE_BACK_TOKENS // cache.page_size)
        state = cache.num_available_pages, cache.num_evicted_pages
        if any(abs(now - before) > num_pages // 16 for now, before in zip(state, self._swept_at, strict=True)):
            self._swept_at = state
            self._want(self._residents_among(cache.next_to_evict(num_pages)))

    def _residents_among(self, page_ids: Sequence[int]) -> list[Resident]:
        return list(filter(None, map(self._residents.get, page_ids)))

    def _want(self, residents: list[Resident]) -> None:
        """With all that comes before them, without which they could never be hit."""
        lacking = [each for each in residents if not (each.is_wanted or self._slots.find(each.block))]
        for resident in chain(*(leaf.lineage() for leaf in _leaves_among(lacking))):
            if not (resident.is_wanted or self._slots.find(resident.block)):
                resident.is_wanted = True
                self._wanted.append(resident)

    def _is_cached(self, resident: Resident) -> bool:
        attachments = self._cache.attachments(resident.page_ids[0])
        is_whole = all(attachments) and attachments == resident.attachments
        return is_whole and self._residents.get(resident.page_ids[0][-1]) is resident

    def _save(self, residents: list[Resident]) -> None:
        for resident in residents:
            resident.is_wanted = False
        by_key = {each.block.key: each for each in residents if self._is_cached(each)}
        prefixes = [[each.block for each in leaf.lineage()] for leaf in _leaves_among(list(by_key.values()))]
        self._touch(prefixes)  # so that no block evicts its own beginning
        if entries := self._slots.reserve(each.block for each in by_key.values()):
            self._touch(prefixes)
            sources = [by_key[entry.block.key] for entry in entries]
            tables = [list(chain(*group)) for group in zip(*(each.all_page_ids() for each in sources), strict=True)]
            copy = partial(self._memory.save, tables, host_pages_of(entries, self.blocks))
            self.num_copies += 1
            self._lane.submit(copy, partial(self._finish, entries, sources))

    def _touch(self, prefixes: list[list[Block]]) -> None:
        for prefix in prefixes:
            self._slots.touch(prefix)

    def _finish(self, entries: list[Entry], sources: list[Resident], error: Exception | None) -> None:
        self.num_copies -= 1
        if error is not None:
            logger.warning("KV could not be copied to host memory: %r", error)
        pairs = zip(entries, sources, strict=True) if error is None else ()
        saved = [source for entry, source in pairs if self._is_cached(source) and self._slots.fill(entry)]
        self.num_saved += len(saved)
        for entry in entries:
            self._slots.end_writing(entry)
        for leaf in _leaves_among(saved):
            self._on_saved([each.block for each in leaf.lineage()])


def _leaves_among(residents: list[Resident]) -> list[Resident]:
    parents = {each.parent for each in residents}
    return [each for each in residents if each not in parents]


def host_pages_of(entries: Sequence[Entry], blocks: Blocks) -> list[int]:
    return [entry.slot * blocks.num_pages + index for entry in entries for index in range(blocks.num_pages)]
