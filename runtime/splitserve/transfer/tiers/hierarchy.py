"""Puts the host and the storage tier behind the scheduler's seam."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from splitserve.cache.kv import KvCache
from splitserve.options import TierOptions
from splitserve.protocol.status import TierStatus
from splitserve.scheduler.request import Request
from splitserve.scheduler.tiers import Prefetched, Restored, TierEvent, Tiers
from splitserve.transfer.memory import HostPages
from splitserve.transfer.tiers.backups import Backups, host_pages_of
from splitserve.transfer.tiers.blocks import Block, Blocks
from splitserve.transfer.tiers.faults import Faults
from splitserve.transfer.tiers.lanes import Lane, Sequels
from splitserve.transfer.tiers.slots import Entry, HostSlots
from splitserve.transfer.tiers.storage import Prefetcher, Writer
from splitserve.transfer.tiers.stores import Store

logger = logging.getLogger(__name__)


class Hierarchy(Tiers):
    """All its accounts are kept on the scheduler's thread. Only bytes move on others."""

    def __init__(
        self,
        cache: KvCache,
        kv_fingerprint: str,
        memory: HostPages,
        store: Store | None,
        options: TierOptions,
        wake: Callable[[], None],
        make_lane: Callable[[str, int, Sequels], Lane] = Lane,
    ) -> None:
        super().__init__()
        self._page_size = cache.page_size
        self._memory = memory
        self._blocks = Blocks(kv_fingerprint, cache.page_size)
        self._slots = HostSlots(memory.num_pages // self._blocks.num_pages, self.marks)
        self._sequels = Sequels(wake)
        self._events: list[TierEvent] = []
        self._num_restored_tokens = 0

        def lane(name: str, num_threads: int = 1) -> Lane:
            return make_lane(name, num_threads, self._sequels)

        self._restores = lane("kv-restore")
        self._faults = Faults()
        self._prefetcher = (
            Prefetcher(store, self._slots, self._pieces_of, lane, self._faults, options) if store else None
        )
        self._writer = Writer(store, self._slots, self._pieces_of, lane, self._faults) if store else None
        on_saved = self._writer.write if self._writer else lambda prefix: None
        policy = options.hicache_write_policy
        self._backups = Backups(cache, self._blocks, self._slots, memory, lane("kv-backup"), policy, on_saved)
        self._cache = cache

    @property
    def is_copying(self) -> bool:
        return self._backups.num_copies > 0

    def prefetch(self, request: Request) -> bool:
        if self._prefetcher is None:
            return False
        blocks = self._blocks_of(request)
        self._slots.touch(blocks)
        lacking = blocks[self._cache.count_cached_tokens(request.cache_key) // self._blocks.num_tokens :]
        return self._prefetcher.begin(request, lacking, partial(self._post, Prefetched(request)))

    def forget(self, request: Request) -> None:
        if self._prefetcher is not None:
            self._prefetcher.release(request)

    def restore(self, request: Request) -> bool:
        assert request.seat is not None
        allocation, blocks = request.seat.allocation, self._blocks_of(request)
        first_page = allocation.prefix.depth
        first_block, num_skipped_pages = divmod(first_page, self._blocks.num_pages)
        self._slots.touch(blocks)
        self._backups.on_hit(allocation.page_tables[0][:first_page])
        entries = list(filter(None, map(self._slots.find, takewhile(self._slots.has, blocks[first_block:]))))
        for entry in entries:
            entry.num_pins += 1
        self.forget(request)
        if not entries:
            return False
        host_pages = host_pages_of(entries, self._blocks)[num_skipped_pages:]
        self._cache.skip_to(allocation, (first_page + len(host_pages)) * self._page_size)
        tables = [table[first_page : first_page + len(host_pages)] for table in allocation.page_tables]
        num_prefetched_pages = sum(entry.is_prefetched for entry in entries) * self._blocks.num_pages
        num_prefetched_pages -= num_skipped_pages * entries[0].is_prefetched
        for entry in entries:
            entry.is_prefetched = False
        event = Restored(request, len(host_pages) * self._page_size, num_prefetched_pages * self._page_size)
        self._restores.submit(partial(self._memory.load, tables, host_pages), partial(self._finish, event, entries))
        return True

    def on_steps(self, num_planned: int, num_retired: int) -> None:
        self._backups.on_steps(num_planned, num_retired)

    def poll(self) -> Sequence[TierEvent]:
        self._sequels.run()
        events, self._events = self._events, []
        return events

    def flush(self, kv_fingerprint: str | None = None) -> None:
        if self._prefetcher is not None:
            self._prefetcher.release_all()
        self._slots.clear()
        if kv_fingerprint is not None:
            self._blocks = self._backups.blocks = Blocks(kv_fingerprint, self._page_size)

    def status(self) -> TierStatus:
        size = self._blocks.num_tokens
        return TierStatus(
            max_host_tokens=self._slots.num_slots * size,
            num_host_tokens=self._slots.num_used * size,
            num_saved_tokens=self._backups.num_saved * size,
            num_restored_tokens=self._num_restored_tokens,
            num_stored_tokens=self._writer.num_written * size if self._writer else 0,
            num_prefetched_tokens=self._prefetcher.num_read * size if self._prefetcher else 0,
            storage_faults=dict(self._faults.counts) if self._writer else {},
        )

    def _blocks_of(self, request: Request) -> list[Block]:
        return self._blocks.of(*request.cache_key)

    def _pieces_of(self, entry: Entry) -> list[memoryview]:
        return self._memory.view(entry.slot * self._blocks.num_pages, self._blocks.num_pages)

    def _post(self, event: TierEvent) -> None:
        self._events.append(event)

    def _finish(self, event: Restored, entries: list[Entry], error: Exception | None) -> None:
        for entry in entries:
            self._slots.unpin(entry)
        if error is not None:
            event.request.log(
                logger, logging.WARNING, "prefills, as KV could not be copied from host memory: %r", error
            )
            self._slots.clear()  # or a request that has to take its seat again would try again
            event = Restored(event.request, 0, 0)
        self._num_restored_tokens += event.num_tokens
        self._post(event)
