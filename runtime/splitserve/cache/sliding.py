"""The KV cache of a model with both full and sliding-window layers.

The radix tree has only the full layers' pages. A sliding page is *attached* to the cached page of the same tokens, and
is evicted on its own. So a prefix hits as far as the last point whose whole window is still attached.

A request gets its sliding pages step by step. What it is promised is its *claim*: enough for a window and one more
page, or for all its tokens if they are fewer. A step of more tokens than that borrows what nobody has claimed.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from splitserve.cache.groups import CacheGroup
from splitserve.cache.kv import Allocation, Attachment, CacheKey, KvCache, TokenIds
from splitserve.cache.pool import PageIds, PagePool, PoolCorruptedError
from splitserve.cache.radix import Node

# Kept behind the window, since a request that moves is asked for the KV of a few tokens ago.
TRAILING_PAGES = 3


def max_claim(window: int, page_size: int) -> int:
    return -(-window // page_size) + TRAILING_PAGES + 2


def cache_for(groups: Sequence[CacheGroup], page_size: int, max_step_tokens: int, *, reuse_prefixes: bool) -> KvCache:
    if groups[-1].slides:
        return SlidingCache(groups, page_size, max_step_tokens, reuse_prefixes=reuse_prefixes)
    return KvCache(groups, page_size, reuse_prefixes=reuse_prefixes)


class WindowPool:
    """Sliding pages, of which the attached ones that no request holds are evicted in the order of their last use."""

    def __init__(self, num_pages: int) -> None:
        self._pool = PagePool(num_pages)
        (self.no_page,) = self._pool.allocate(1)  # stands in page tables for what has slid out
        self.capacity = num_pages - 1
        self.attached: dict[int, Attachment] = {}  # by the id of the cached page
        self._owners: dict[int, int] = {}  # the reverse
        self._idle: OrderedDict[int, None] = OrderedDict()

    def allocate(self, num_pages: int) -> PageIds:
        while self._pool.num_free < num_pages:
            self.detach([self._owners[next(iter(self._idle))]])
        return self._pool.allocate(num_pages)

    def share(self, owners: Iterable[int]) -> PageIds:
        page_ids = array("I", [self.attached[owner].page_id for owner in owners])
        self._pool.share(page_ids)
        for page_id in page_ids:
            self._idle.pop(page_id, None)
        return page_ids

    def release(self, page_ids: PageIds) -> None:
        self._pool.release(page_ids)
        for page_id in page_ids:
            if page_id in self._owners and self._pool.count_holders(page_id) == 1:
                self._idle[page_id] = None

    def attach(self, owners: PageIds, page_ids: PageIds) -> None:
        for owner, page_id in zip(owners, page_ids, strict=True):
            if owner not in self.attached:
                self.attached[owner], self._owners[page_id] = Attachment(page_id), owner
                self._pool.share([page_id])

    def detach(self, owners: Iterable[int]) -> None:
        for owner in owners:
            if attachment := self.attached.pop(owner, None):
                del self._owners[attachment.page_id], self._idle[attachment.page_id]
                self._pool.release([attachment.page_id])

    def check_idle(self) -> None:
        self._pool.check(array("I", [self.no_page, *self._idle]))


class SlidingCache(KvCache):
    def __init__(
        self, groups: Sequence[CacheGroup], page_size: int, max_step_tokens: int, *, reuse_prefixes: bool
    ) -> None:
        super().__init__(groups[:-1], page_size, reuse_prefixes=reuse_prefixes)
        self._group = groups[-1]
        self._window = WindowPool(self._group.num_pages)
        self._max_claim = max_claim(self._group.kind.window, page_size)
        self._num_unclaimed = self._window.capacity
        # Admission leaves these, for prompts to borrow and for short requests to grow into.
        self._num_kept_back = min(self.pages_for(max_step_tokens), self._window.capacity // 4)

    @property
    def num_used_pages(self) -> int:
        """If the sliding pool is the fuller, as many as make that share. So routers and autoscalers see it."""
        num_claimed = self._window.capacity - self._num_unclaimed
        return max(super().num_used_pages, num_claimed * self.num_pages // self._window.capacity)

    def allocate(self, key: CacheKey, num_spare_pages: int) -> Allocation | None:
        claim = min(self.pages_for(len(key.token_ids)), self._max_claim)
        is_alone = self._num_unclaimed == self._window.capacity
        if claim + (0 if is_alone else self._num_kept_back) > self._num_unclaimed:
            return None
        if (allocation := super().allocate(key, num_spare_pages)) is None:
            return None
        depth = allocation.prefix.depth
        allocation.window_start = start = self._first_page(depth * self.page_size)
        hits = self._window.share(allocation.page_tables[0][start:depth])
        allocation.page_tables.append(self._no_pages(start) + hits)
        self._num_unclaimed -= claim
        return allocation

    def grow(self, allocation: Allocation, num_pages: int) -> bool:
        if min(allocation.num_pages + num_pages, self._max_claim) - self._claim(allocation) > self._num_unclaimed:
            return False
        with self._changing(allocation):
            return super().grow(allocation, num_pages)

    def reach(self, allocation: Allocation, num_tokens: int) -> int:
        table = allocation.page_tables[-1]
        max_end = allocation.window_start + self._claim(allocation) + self._num_unclaimed
        with self._changing(allocation):
            table.extend(self._window.allocate(max(min(self.pages_for(num_tokens), max_end) - len(table), 0)))
        return min(len(table) * self.page_size, num_tokens)

    def slide(self, allocation: Allocation, token_ids: TokenIds, num_tokens: int) -> None:
        start = self._first_page(num_tokens) - TRAILING_PAGES
        if start > allocation.prefix.depth:
            self.publish(allocation, token_ids, min(num_tokens, len(token_ids)))
        self._let_go(allocation, start)

    def skip_to(self, allocation: Allocation, num_tokens: int) -> None:
        self._let_go(allocation, self._first_page(num_tokens))
        self.reach(allocation, num_tokens)

    def can_compute(self, allocation: Allocation, position: int) -> bool:
        return allocation.window_start <= self._first_page(position + 1)

    def attachments(self, page_ids: PageIds) -> list[Attachment | None]:
        return list(map(self._window.attached.get, page_ids))

    def publish(self, allocation: Allocation, token_ids: TokenIds, num_tokens: int) -> None:
        super().publish(allocation, token_ids, num_tokens)
        held = slice(allocation.window_start, allocation.prefix.depth)
        self._window.attach(self.cached_pages_of(allocation)[0][held], allocation.page_tables[-1][held])

    def release(self, allocation: Allocation) -> None:
        self._num_unclaimed += self._claim(allocation)
        self._window.release(allocation.page_tables[-1][allocation.window_start :])
        super().release(allocation)

    def check_idle(self) -> None:
        super().check_idle()
        if num_claimed := self._window.capacity - self._num_unclaimed:
            raise PoolCorruptedError(f"{num_claimed} sliding pages are claimed, with no request left")
        self._window.check_idle()

    def _on_evict(self, page_ids: PageIds) -> None:
        self._window.detach(page_ids)
        super()._on_evict(page_ids)

    def _pin_prefix(self, key: CacheKey) -> Node:
        longest = super()._pin_prefix(key)
        owners, depth = self._tree.page_ids_to(longest)[0], longest.depth
        for index in reversed(range(depth)):
            if index < self._first_page(depth * self.page_size):
                break
            if owners[index] not in self._window.attached:
                depth = index
        if depth == longest.depth:
            return longest
        prefix = super()._pin_prefix(key._replace(max_cached_tokens=depth * self.page_size))
        self._tree.unpin(longest)
        return prefix

    def _let_go(self, allocation: Allocation, start: int) -> None:
        table, old_start = allocation.page_tables[-1], allocation.window_start
        if start > old_start:
            with self._changing(allocation):
                self._window.release(table[old_start:start])
                table[old_start:start], allocation.window_start = self._no_pages(start - old_start), start

    @contextmanager
    def _changing(self, allocation: Allocation) -> Iterator[None]:
        before = self._claim(allocation)
        yield
        self._num_unclaimed += before - self._claim(allocation)

    def _claim(self, allocation: Allocation) -> int:
        num_held = len(allocation.page_tables[-1]) - allocation.window_start
        return max(min(allocation.num_pages, self._max_claim), num_held)

    def _first_page(self, num_tokens: int) -> int:
        return self._group.first_page_needed(num_tokens, self.page_size)

    def _no_pages(self, count: int) -> PageIds:
        return array("I", [self._window.no_page]) * count
