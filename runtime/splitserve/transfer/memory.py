"""The bytes of KV pages, as transfers see them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class Landing(NamedTuple):
    """Where the bytes of some pages are to be put."""

    pieces: list[memoryview]
    finish: Callable[[], None]  # once this returns, any step submitted later sees the pages


class Window(Protocol):
    """A small buffer beside the pool, on its device, through which pages go when a transport moves them.

    A peer maps or reads only this. So a dead engine's pool is not kept alive by a peer's mapping, a network card needs
    no view of the whole GPU, and a late read can reach no request's pages.
    """

    @property
    def address(self) -> int: ...

    @property
    def num_bytes(self) -> int: ...

    @property
    def gpu_id(self) -> int | None:
        """None in host memory."""

    def stage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        """Copy pages from the pool to here. Returns their checksum, once they have arrived."""

    def unstage(self, group: int, page_ids: Sequence[int], offset: int) -> int:
        """The reverse. The checksum is taken after the copy, so that it shows a write which came during it."""


class HostPages(Protocol):
    """Room for pages in host memory. Tables have one sequence for each group, as long as `host_page_ids`."""

    @property
    def num_pages(self) -> int: ...

    def save(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None: ...

    def load(self, page_tables: Sequence[Sequence[int]], host_page_ids: Sequence[int]) -> None:
        """Once this returns, any step submitted later sees the pages."""

    def view(self, first_page: int, num_pages: int) -> list[memoryview]:
        """For each group, the bytes of those host pages."""


class PageMemory(Protocol):
    """Copies whole pages out of and into the pool. Safe to call from several threads while steps run.

    The caller holds the pages, and no step in flight may write the part of them that matters. Pieces of bytes
    hold `CacheGroup.page_bytes` per page, in the order of `page_ids`, in a layout that the KV fingerprint covers. They
    may be views of the pool itself.
    """

    @property
    def is_on_gpu(self) -> bool: ...

    def read_pages(self, group: int, page_ids: Sequence[int]) -> list[memoryview]: ...

    def land_pages(self, group: int, page_ids: Sequence[int]) -> Landing: ...

    def open_window(self, num_bytes: int) -> Window: ...

    def open_host_pages(self, num_pages: int) -> HostPages: ...
