"""The pages of one cache group, counted by how many holders each has."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

# Packed, so that slicing, joining and comparing them takes no loop in Python.
PageIds: TypeAlias = "array[int]"


class PoolCorruptedError(RuntimeError):
    """The accounts of the KV pool do not add up. This is a bug, and the cache can no longer be trusted."""


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._ref_counts = array("I", [0]) * num_pages
        self._free = array("I", range(num_pages))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def count_holders(self, page_id: int) -> int:
        return self._ref_counts[page_id]

    def allocate(self, num_pages: int) -> PageIds:
        """Free pages, each with one holder. The caller has made sure that there are enough."""
        start = len(self._free) - num_pages
        page_ids = self._free[start:]
        del self._free[start:]
        self.share(page_ids)
        return page_ids

    def share(self, page_ids: Iterable[int]) -> None:
        ref_counts = self._ref_counts
        for page_id in page_ids:
            ref_counts[page_id] += 1

    def release(self, page_ids: Iterable[int]) -> None:
        ref_counts = self._ref_counts
        for page_id in page_ids:
            ref_counts[page_id] -= 1  # unsigned, so one release too many raises
            if not ref_counts[page_id]:
                self._free.append(page_id)

    def check(self, held: PageIds) -> None:
        """Raise unless each page is either free, or in `held` with no other holder."""
        ref_counts = np.asarray(self._ref_counts)
        times_held = np.bincount(held, minlength=len(ref_counts))
        times_free = np.bincount(self._free, minlength=len(ref_counts))
        wrong = np.flatnonzero((ref_counts != times_held) | (times_held + times_free != 1))
        if len(wrong):
            page_id = wrong[0]
            raise PoolCorruptedError(
                f"{len(wrong)} KV pages are leaked or counted twice; page {page_id} has {ref_counts[page_id]} holders, "
                f"is cached {times_held[page_id]} times and is free {times_free[page_id]} times"
            )
