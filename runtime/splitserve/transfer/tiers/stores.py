"""What a storage backend must do. Any call may block or raise, and several threads call at once."""

from collections.abc import Sequence
from typing import Protocol

from splitserve.transfer.tiers.blocks import Key

FORMAT_VERSION = 1  # also in each record's name, so that releases with different formats can share a store


class Store(Protocol):
    def count_present(self, keys: Sequence[Key]) -> int:
        """Up to the first that is missing. Those count as used."""

    def get(self, key: Key, pieces: Sequence[memoryview]) -> int | None:
        """The record's size, or None if there is none. If the pieces have just that size, they are filled."""

    def put(self, key: Key, pieces: Sequence[memoryview]) -> None:
        """A reader sees all of the record or none."""

    def remove(self, key: Key) -> None: ...

    def clear(self) -> None:
        """Remove the records of all models, and nothing else."""
