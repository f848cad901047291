"""Which block is in which slot of host memory, and which was used least recently."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from splitserve.cache.marks import Marks
from splitserve.transfer.tiers.blocks import Block, Key


@dataclass(eq=False, slots=True)
class Entry:
    block: Block
    slot: int
    num_pins: int = 1  # of copies that read or write its slot, and of requests that will
    is_filled: bool = False
    is_prefetched: bool = False  # it has come from storage, and no request has used it yet


class HostSlots:
    """A prefix is of no use without its beginning, so blocks are touched from the last to the first."""

    def __init__(self, num_slots: int, marks: Marks) -> None:
        self.num_slots = num_slots
        self._marks = marks
        self._free = list(reversed(range(num_slots)))
        self._entries: OrderedDict[Key, Entry] = OrderedDict()  # the least recently used first

    @property
    def num_used(self) -> int:
        return self.num_slots - len(self._free)

    def find(self, block: Block) -> Entry | None:
        return self._entries.get(block.key)

    def has(self, block: Block) -> bool:
        return block.key in self._entries and self._entries[block.key].is_filled

    def touch(self, blocks: Sequence[Block]) -> None:
        for block in reversed(blocks):
            if block.key in self._entries:
                self._entries.move_to_end(block.key)

    def reserve(self, blocks: Iterable[Block]) -> list[Entry]:
        """Pinned entries for those that have none, for as many of them as there is room."""
        missing = {block.key: block for block in blocks if block.key not in self._entries}
        victims: list[Entry] = []
        for entry in self._entries.values():
            if len(victims) + len(self._free) >= len(missing):
                break
            if not entry.num_pins:
                victims.append(entry)
        for entry in victims:
            self.drop(entry)
        slots = sorted(self._free.pop() for _ in range(min(len(missing), len(self._free))))  # neighbours copy as one
        entries = [Entry(block, slot) for block, slot in zip(missing.values(), slots, strict=False)]
        self._entries.update((entry.block.key, entry) for entry in reversed(entries))
        return entries

    def fill(self, entry: Entry) -> bool:
        """False if it was dropped while its slot was being written."""
        if self.find(entry.block) is entry:
            entry.is_filled = True
            self._marks.hold(entry.block.marks)
        return entry.is_filled

    def end_writing(self, entry: Entry) -> None:
        """Gives up the pin that `reserve` gave."""
        if not entry.is_filled:
            self._forget(entry)
        self.unpin(entry)

    def unpin(self, entry: Entry) -> None:
        entry.num_pins -= 1
        self._free_if_unused(entry)

    def drop(self, entry: Entry) -> None:
        self._forget(entry)
        self._free_if_unused(entry)

    def clear(self) -> None:
        for entry in list(self._entries.values()):
            self.drop(entry)

    def _forget(self, entry: Entry) -> None:
        if self.find(entry.block) is entry:
            del self._entries[entry.block.key]
            self._marks.drop(entry.block.marks if entry.is_filled else ())

    def _free_if_unused(self, entry: Entry) -> None:
        if not entry.num_pins and self.find(entry.block) is not entry:
            self._free.append(entry.slot)
