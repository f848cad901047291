"""The bytes of KV pages, as transfers see them."""

from collections.abc import Sequence
from typing import Protocol


class PageMemory(Protocol):
    """Copies whole pages out of and into the pool. Safe to call from several threads while steps run.

    The caller holds the pages, and no step in flight may write the part of them that matters. A buffer has
    `CacheGroup.page_bytes` per page, in the order of `page_ids`, in a layout that the KV fingerprint covers.
    """

    def read_pages(self, group: int, page_ids: Sequence[int]) -> memoryview: ...

    def write_pages(self, group: int, page_ids: Sequence[int], data: memoryview) -> None:
        """Once this returns, any step submitted later sees the pages. `data` is a writable buffer of bytes."""
