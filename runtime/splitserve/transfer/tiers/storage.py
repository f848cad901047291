"""Moves blocks between host memory and a store. Whatever the store does, the worst that comes of it is a miss.

Prefetches pin at most half of the host's slots and writes a third, so a store that hangs leaves the host tier working.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile, takewhile

from splitserve.options import TierOptions
from splitserve.transfer.tiers.blocks import Block
from splitserve.transfer.tiers.faults import Faults
from splitserve.transfer.tiers.lanes import Lane
from splitserve.transfer.tiers.records import read_record, write_record
from splitserve.transfer.tiers.slots import Entry, HostSlots
from splitserve.transfer.tiers.stores import Store

NUM_THREADS = 4
MAX_OPEN_LOOK_UPS = 4096
MAX_OPEN_READS = 64

PiecesOf = Callable[[Entry], list[memoryview]]
MakeLane = Callable[[str, int], Lane]


@dataclass(eq=False)
class Prefetch:
    on_end: Callable[[], None] | None  # None once its request has been let go
    num_reads_before: int
    is_looking: bool = True
    is_overdue: bool = False
    is_released: bool = False
    unread: list[Block] = field(default_factory=list)  # that the store has, while they wait for their turn
    num_awaited: int = 0
    held: list[Entry] = field(default_factory=list)  # or later prefetches would evict them before they are used


class Prefetcher:
    def __init__(
        self, store: Store, slots: HostSlots, pieces_of: PiecesOf, lane: MakeLane, faults: Faults, options: TierOptions
    ) -> None:
        self.num_read = 0
        self._store = store
        self._slots = slots
        self._pieces_of = pieces_of
        self._faults = faults
        self._look_ups, self._reads = lane("kv-look-up", NUM_THREADS), lane("kv-read", NUM_THREADS)
        self._deadlines = lane("kv-deadline", 1)
        self._patience_s = options.prefetch_patience_s
        self._waits = options.hicache_storage_prefetch_policy != "best_effort"
        self._max_held = max(slots.num_slots // 2, 1)
        self._max_reads = min(max(slots.num_slots // 8, 1), MAX_OPEN_READS)
        self._by_owner: dict[Hashable, Prefetch] = {}
        self._line: dict[Prefetch, None] = {}  # those with unread blocks, the oldest first
        self._waiters: dict[Entry, list[Prefetch]] = {}  # of each read that is open
        self._num_held = self._num_looking = self._num_overdue = self._num_ended_reads = 0

    def begin(self, owner: Hashable, blocks: Sequence[Block], on_end: Callable[[], None]) -> bool:
        """True if `on_end` will be called, by the deadline at the latest. Reads go on until the release."""
        blocks = list(dropwhile(self._slots.has, blocks))[: self._max_held]
        if not blocks or self._num_overdue or self._faults.is_resting or self._num_looking >= MAX_OPEN_LOOK_UPS:
            return False
        prefetch = self._by_owner[owner] = Prefetch(on_end if self._waits else lambda: None, self._num_ended_reads)
        self._num_looking += 1
        count = partial(self._store.count_present, [block.key for block in blocks])
        self._look_ups.submit(count, partial(self._on_look_up, prefetch, blocks))
        # All wait equally long, so one thread that sleeps for each in turn wakes for each in time.
        wait = partial(_sleep_until, time.monotonic() + self._patience_s)
        self._deadlines.submit(wait, lambda _: self._on_deadline(prefetch))
        return self._waits

    def release(self, owner: Hashable) -> None:
        if prefetch := self._by_owner.pop(owner, None):
            self._stop(prefetch)
            self._advance()

    def release_all(self) -> None:
        while self._by_owner:
            self._stop(self._by_owner.popitem()[1])

    def _stop(self, prefetch: Prefetch) -> None:
        prefetch.is_released = True
        self._line.pop(prefetch, None)
        self._num_held -= len(prefetch.held)
        while prefetch.held:
            self._slots.unpin(prefetch.held.pop())
        self._let_go(prefetch)

    def _on_look_up(self, prefetch: Prefetch, blocks: list[Block], count: int | Exception) -> None:
        prefetch.is_looking = False
        self._num_looking -= 1
        self._num_overdue -= prefetch.is_overdue
        if isinstance(count, Exception):
            self._faults.rest()
            self._faults.note(count)
        elif count and not prefetch.is_released:
            prefetch.unread, self._line[prefetch] = blocks[:count], None
            self._advance()
        self._let_go_if_done(prefetch)

    def _advance(self) -> None:
        while self._line and (room := min(self._max_reads - len(self._waiters), self._max_held - self._num_held)) > 0:
            prefetch = next(iter(self._line))
            blocks, prefetch.unread = prefetch.unread[:room], prefetch.unread[room:]
            for entry in self._slots.reserve(blocks):
                self._waiters[entry] = []
                read = partial(read_record, self._store, entry.block.key, self._pieces_of(entry))
                self._reads.submit(read, partial(self._on_read, entry))
            for entry in filter(None, map(self._slots.find, blocks)):
                entry.num_pins += 1
                prefetch.held.append(entry)
                self._num_held += 1
                if entry in self._waiters:
                    self._waiters[entry].append(prefetch)
                    prefetch.num_awaited += 1
            if not prefetch.unread:
                del self._line[prefetch]
                self._let_go_if_done(prefetch)

    def _on_read(self, entry: Entry, is_there: bool | Exception) -> None:
        self._num_ended_reads += 1
        if isinstance(is_there, Exception):
            self._faults.note(is_there)
        elif is_there and self._slots.fill(entry):
            entry.is_prefetched = True
            self.num_read += 1
        self._slots.end_writing(entry)
        for prefetch in self._waiters.pop(entry):
            prefetch.num_awaited -= 1
            if not entry.is_filled:
                self._line.pop(prefetch, None)  # what follows a gap is of no use
            self._let_go_if_done(prefetch)
        self._advance()

    def _on_deadline(self, prefetch: Prefetch) -> None:
        if prefetch.is_looking:
            prefetch.is_overdue = True
            self._num_overdue += 1
        if prefetch.on_end is not None:
            if self._waiters and self._num_ended_reads == prefetch.num_reads_before:
                self._faults.rest()
            self._faults.note(TimeoutError(f"a prefetch was not done after {self._patience_s:g} s"))
            self._let_go(prefetch)

    def _let_go_if_done(self, prefetch: Prefetch) -> None:
        if not (prefetch.is_looking or prefetch in self._line or prefetch.num_awaited):
            self._let_go(prefetch)

    def _let_go(self, prefetch: Prefetch) -> None:
        on_end, prefetch.on_end = prefetch.on_end, None
        if on_end is not None:
            on_end()


class Writer:
    def __init__(self, store: Store, slots: HostSlots, pieces_of: PiecesOf, lane: MakeLane, faults: Faults) -> None:
        self.num_written = 0
        self._store = store
        self._slots = slots
        self._pieces_of = pieces_of
        self._faults = faults
        self._lane = lane("kv-write", NUM_THREADS)
        self._max_writes = max(slots.num_slots // 3, 1)
        self._writing: set[Entry] = set()
        self._num_looking = 0

    def write(self, prefix: list[Block]) -> None:
        """All of it that the store lacks, which mends a gap too. The look-up keeps the rest from being evicted."""
        if self._num_looking >= MAX_OPEN_LOOK_UPS:
            self._faults.counts["backlog"] += 1
            return
        self._num_looking += 1
        count = partial(self._store.count_present, [block.key for block in prefix])
        self._lane.submit(count, partial(self._on_look_up, prefix))

    def _on_look_up(self, prefix: list[Block], count: int | Exception) -> None:
        self._num_looking -= 1
        if isinstance(count, Exception):
            self._faults.note(count)
            return
        found = filter(None, map(self._slots.find, takewhile(self._slots.has, prefix[count:])))
        entries = [entry for entry in found if entry not in self._writing]
        kept = entries[: self._max_writes - len(self._writing)]
        self._faults.counts["backlog"] += len(entries) - len(kept)
        for entry in reversed(kept):  # a store evicts the oldest, and that should be a prefix's end
            entry.num_pins += 1
            self._writing.add(entry)
            write = partial(write_record, self._store, entry.block.key, self._pieces_of(entry))
            self._lane.submit(write, partial(self._on_written, entry))

    def _on_written(self, entry: Entry, is_new: bool | Exception) -> None:
        self._slots.unpin(entry)
        self._writing.remove(entry)
        if isinstance(is_new, Exception):
            self._faults.note(is_new)
        else:
            self.num_written += is_new


def _sleep_until(deadline_s: float) -> None:
    time.sleep(max(deadline_s - time.monotonic(), 0))
