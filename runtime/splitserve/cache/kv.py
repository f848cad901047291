"""The KV cache as the scheduler sees it: pages for tokens, shared where prefixes are equal."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from splitserve.cache.groups import CacheGroup
from splitserve.cache.marks import DeviceMarks
from splitserve.cache.pool import PageIds, PagePool
from splitserve.cache.radix import Node, RadixTree

TokenIds: TypeAlias = "array[int]"  # of type "I"; their bytes are the keys of the radix tree


class CacheKey(NamedTuple):
    """What a request looks for in the cache."""

    namespace: bytes  # a digest of all else that its KV depends on, or that keeps it apart
    token_ids: TokenIds
    max_cached_tokens: int  # the others are computed in any case, for their logits


@dataclass(eq=False, slots=True)
class Allocation:
    """One request's pages. It holds a reference to each, and a pin on its longest prefix in the tree."""

    page_tables: list[PageIds]  # per group
    prefix: Node
    namespace: bytes
    window_start: int = 0  # the first page that it holds in a group that slides

    @property
    def num_pages(self) -> int:
        return len(self.page_tables[0])


@dataclass(frozen=True, eq=False, slots=True)
class Attachment:
    """A sliding group's page beside a cached one. The page is unchanged as long as this object is attached."""

    page_id: int


class Watcher(Protocol):
    def on_publish(self, allocation: Allocation, token_ids: TokenIds, first_page: int) -> None:
        """The allocation's prefix is new from that page on. Steps in flight may still be computing it."""

    def on_evict(self, page_ids: PageIds) -> None:
        """Of the first group."""


class KvCache:
    """Counts are in pages of one group, since every group here needs a page for the same tokens.

    `SlidingCache` adds a group that does not, and gives a meaning to the methods that do nothing here.
    """

    def __init__(self, groups: Sequence[CacheGroup], page_size: int, *, reuse_prefixes: bool) -> None:
        self.page_size = page_size
        self._pools = [PagePool(group.num_pages) for group in groups]
        self._smallest_pool = min(self._pools, key=lambda pool: pool.num_free)
        self.num_pages = self._smallest_pool.num_free
        self.marks = DeviceMarks(page_size)
        self._watchers: list[Watcher] = []
        self._tree = RadixTree(self._pools, page_size * array("I").itemsize, self._on_evict)
        self.reuses_prefixes = reuse_prefixes
        self.num_evicted_pages = 0  # to make room, so a flush does not count

    @property
    def num_evictable_pages(self) -> int:
        return self._tree.num_evictable_pages

    @property
    def num_available_pages(self) -> int:
        return self._smallest_pool.num_free + self._tree.num_evictable_pages

    @property
    def num_used_pages(self) -> int:
        return max(self.num_pages - self.num_available_pages, 0)

    def watch(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)

    def cached_pages_of(self, allocation: Allocation) -> list[PageIds]:
        """Per group. They are the tree's own, of which the allocation may have twins."""
        return self._tree.page_ids_to(allocation.prefix)

    def next_to_evict(self, num_pages: int) -> PageIds:
        """The pages of the first group that would go if that many were needed, and the rest of their runs."""
        return self._tree.oldest_pages(num_pages - self._smallest_pool.num_free)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def find_prefix(self, key: CacheKey) -> Node:
        """Where the pages end that `allocate` would find."""
        prefix = self._pin_prefix(key)
        self._tree.unpin(prefix)
        return prefix

    def count_cached_tokens(self, key: CacheKey) -> int:
        return self.find_prefix(key).depth * self.page_size

    def allocate(self, key: CacheKey, num_spare_pages: int) -> Allocation | None:
        """Pages for all these tokens, cached ones first, or None if that would not leave the spare ones."""
        prefix = self._pin_prefix(key)
        num_new_pages = self.pages_for(len(key.token_ids)) - prefix.depth
        if num_new_pages + num_spare_pages > self.num_available_pages:
            self._tree.unpin(prefix)
            return None
        allocation = Allocation(self._tree.page_ids_to(prefix), prefix, key.namespace)
        for pool, page_table in zip(self._pools, allocation.page_tables, strict=True):
            pool.share(page_table)
        self._extend(allocation, num_new_pages)
        return allocation

    def grow(self, allocation: Allocation, num_pages: int) -> bool:
        """Add pages, evicting cached ones as needed. False if there are too few."""
        if num_pages > self.num_available_pages:
            return False
        self._extend(allocation, num_pages)
        return True

    def reach(self, allocation: Allocation, num_tokens: int) -> int:
        """Prepare for a step up to that many tokens. Returns how far it can go for now."""
        return num_tokens

    def slide(self, allocation: Allocation, token_ids: TokenIds, num_tokens: int) -> None:
        """All steps up to that many tokens have retired."""

    def skip_to(self, allocation: Allocation, num_tokens: int) -> None:
        """The KV of that many tokens is about to be loaded. If it does not all come, see `can_compute`."""

    def can_compute(self, allocation: Allocation, position: int) -> bool:
        """Whether it has the pages of all that this position sees."""
        return True

    def attachments(self, page_ids: PageIds) -> list[Attachment | None]:
        """Of cached pages of the first group."""
        return []

    def publish(self, allocation: Allocation, token_ids: TokenIds, num_tokens: int) -> None:
        """Let others hit the full pages of the first `num_tokens`. Where the tree has a twin already, it keeps that."""
        end = num_tokens // self.page_size
        if not self.reuses_prefixes or end <= allocation.prefix.depth:
            return
        allocation.prefix = self._tree.descend(allocation.prefix, self._key(token_ids, allocation.prefix.depth, end))
        if (start := allocation.prefix.depth) < end:
            page_ids = [page_table[start:end] for page_table in allocation.page_tables[: len(self._pools)]]
            self.marks.add(allocation.namespace, token_ids, start, page_ids[0])
            allocation.prefix = self._tree.attach(allocation.prefix, self._key(token_ids, start, end), page_ids)
            for watcher in self._watchers:
                watcher.on_publish(allocation, token_ids, start)

    def release(self, allocation: Allocation) -> None:
        self._tree.unpin(allocation.prefix)
        for pool, page_table in zip(self._pools, allocation.page_tables, strict=False):
            pool.release(page_table)

    def flush(self) -> None:
        self._tree.evict(self._tree.num_evictable_pages)

    def check_idle(self) -> None:
        self._tree.check_idle()

    def _extend(self, allocation: Allocation, num_pages: int) -> None:
        if (num_missing := num_pages - self._smallest_pool.num_free) > 0:
            self._tree.evict(num_missing)
            self.num_evicted_pages += num_missing
        for pool, page_table in zip(self._pools, allocation.page_tables, strict=False):
            page_table.extend(pool.allocate(num_pages))

    def _on_evict(self, page_ids: PageIds) -> None:
        self.marks.remove(page_ids)
        for watcher in self._watchers:
            watcher.on_evict(page_ids)

    def _pin_prefix(self, key: CacheKey) -> Node:
        root = self._tree.root_of(key.namespace)
        return self._tree.descend(root, self._key(key.token_ids, 0, key.max_cached_tokens // self.page_size))

    def _key(self, token_ids: TokenIds, first_page: int, end_page: int) -> bytes:
        return token_ids[first_page * self.page_size : end_page * self.page_size].tobytes()
