"""Which adapter is in which slot of the device. Slots are a budget, like rows and pages."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Adapter:
    """A request refers to its adapter, and so keeps it in host memory. Unloading has nothing to count or wait for."""

    digest: str  # of its content
    weights: object  # for the runner


class SlottedAdapter(NamedTuple):
    slot: int
    adapter: Adapter


class AdapterSlots:
    """A slot keeps its adapter until another needs it. The one that has been unused for longest goes first."""

    def __init__(self, num_slots: int) -> None:
        self.offered: Mapping[str, Adapter] = {}  # to new requests, by digest
        self.pinned: Collection[str] = ()  # the digests that keep a slot once they have one; fewer than the slots
        self._slots: dict[str, int] = {}  # by digest
        self._num_seats = [0] * num_slots
        self._unused: dict[int, str] = dict.fromkeys(range(num_slots), "")  # with their digests, oldest first

    @property
    def is_idle(self) -> bool:
        return len(self._unused) == len(self._num_seats)

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.digest in self._slots or self._find_spare() is not None

    def take(self, adapter: Adapter) -> SlottedAdapter:
        if (slot := self._slots.get(adapter.digest)) is None:
            slot = self._find_spare()
            assert slot is not None
            self._slots.pop(self._unused[slot], None)
            self._slots[adapter.digest] = slot
        self._unused.pop(slot, None)
        self._num_seats[slot] += 1
        return SlottedAdapter(slot, adapter)

    def release(self, taken: SlottedAdapter) -> None:
        self._num_seats[taken.slot] -= 1
        if not self._num_seats[taken.slot]:
            self._unused[taken.slot] = taken.adapter.digest

    def _find_spare(self) -> int | None:
        return next((slot for slot, digest in self._unused.items() if digest not in self.pinned), None)
