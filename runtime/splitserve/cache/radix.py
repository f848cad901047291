"""Which pages spell which prefixes, and which of them were used least recently.

A key is opaque bytes, the same number for each page. KV that depends on more than its tokens has a root of its own.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from splitserve.cache.pool import PageIds, PagePool, PoolCorruptedError


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """A run of pages that no cached prefix branches off."""

    parent: "Node | None"
    key: bytes
    page_ids: list[PageIds]  # per group
    depth: int  # in pages, from the root to the end of this run
    num_pins: int = 0  # of this node and of those below it
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by the key of their first page

    @property
    def num_pages(self) -> int:
        return len(self.page_ids[0])


class RadixTree:
    """Holds one reference to each of its pages. A pinned node, and so the path to it, is never evicted."""

    def __init__(self, pools: Sequence[PagePool], key_bytes_per_page: int, on_evict: Callable[[PageIds], None]) -> None:
        """`on_evict` is given the pages of the first group."""
        self._on_evict = on_evict
        self._roots: WeakValueDictionary[bytes, Node] = WeakValueDictionary()  # each lives as long as it is used
        self.num_evictable_pages = 0
        self._pools = pools
        self._key_bytes = key_bytes_per_page
        # Least recently used first. Pins are dropped from the leaf upwards, so the first is always a leaf.
        self._unpinned: OrderedDict[Node, None] = OrderedDict()

    def root_of(self, namespace: bytes) -> Node:
        if (root := self._roots.get(namespace)) is None:
            root = self._roots[namespace] = Node(None, b"", [array("I") for _ in self._pools], depth=0)
        return root

    def descend(self, node: Node, key: bytes) -> Node:
        """Move a pin from `node` down along `key`, as far as the tree goes. The root needs no pin."""
        offset = 0
        while child := node.children.get(key[offset : offset + self._key_bytes]):
            if not key.startswith(child.key, offset):
                child = self._split(child, self._count_shared_pages(child, key, offset))
            if not child.num_pins:
                self._unpinned.pop(child, None)
                self.num_evictable_pages -= child.num_pages
            child.num_pins += 1
            node, offset = child, offset + len(child.key)
        return node

    def attach(self, node: Node, key: bytes, page_ids: list[PageIds]) -> Node:
        """Add pages where `descend` stopped, and move the pin to them."""
        child = Node(node, key, page_ids, depth=node.depth + len(page_ids[0]), num_pins=1)
        node.children[key[: self._key_bytes]] = child
        for pool, group_page_ids in zip(self._pools, page_ids, strict=True):
            pool.share(group_page_ids)
        return child

    def unpin(self, node: Node) -> None:
        for ancestor in path_up(node):
            ancestor.num_pins -= 1
            if not ancestor.num_pins:
                self._unpinned[ancestor] = None
                self.num_evictable_pages += ancestor.num_pages

    def page_ids_to(self, node: Node) -> list[PageIds]:
        """Per group, the pages of the prefix that ends with `node`."""
        return self._join(list(path_up(node))[::-1])

    def oldest_pages(self, min_pages: int) -> PageIds:
        """Of the first group, and of whole nodes. A prefix's beginning comes before its end."""
        nodes = []
        for node in self._unpinned:
            if min_pages <= 0:
                break
            nodes.append(node)
            min_pages -= node.num_pages
        return self._join(nodes[::-1])[0]

    def evict(self, num_pages: int) -> None:
        """Free that many evictable pages, from the ends of the least recently used prefixes."""
        self.num_evictable_pages -= num_pages
        while num_pages:
            leaf = next(iter(self._unpinned))
            num_kept = max(leaf.num_pages - num_pages, 0)
            num_pages -= leaf.num_pages - num_kept
            self._truncate(leaf, num_kept)

    def check_idle(self) -> None:
        """Raise unless nothing is pinned, and each page of the pools is either free or held by this tree alone."""
        nodes = [child for root in self._roots.values() for child in root.children.values()]
        for node in nodes:
            if node.num_pins or node not in self._unpinned:
                raise PoolCorruptedError(f"a prefix of {node.depth} pages is pinned, but no request holds it")
            nodes.extend(node.children.values())
        page_ids = self._join(nodes)
        if len(page_ids[0]) != self.num_evictable_pages:
            raise PoolCorruptedError(f"{len(page_ids[0])} pages are cached, but {self.num_evictable_pages} are counted")
        for pool, group_page_ids in zip(self._pools, page_ids, strict=True):
            pool.check(group_page_ids)

    def _join(self, nodes: Sequence[Node]) -> list[PageIds]:
        return [array("I", b"".join([node.page_ids[group] for node in nodes])) for group in range(len(self._pools))]

    def _count_shared_pages(self, node: Node, key: bytes, offset: int) -> int:
        def differs_by(page_index: int) -> bool:
            return not key.startswith(node.key[: (page_index + 1) * self._key_bytes], offset)

        return bisect_left(range(node.num_pages), True, key=differs_by)

    def _split(self, node: Node, num_pages: int) -> Node:
        """Give the first pages of `node` to a new parent. `node` keeps its end, which is what its holders pinned."""
        assert node.parent is not None
        cut = num_pages * self._key_bytes
        head_page_ids = [page_ids[:num_pages] for page_ids in node.page_ids]
        head = Node(node.parent, node.key[:cut], head_page_ids, node.parent.depth + num_pages, node.num_pins)
        node.parent.children[head.key[: self._key_bytes]] = head
        node.parent, node.key = head, node.key[cut:]
        node.page_ids = [page_ids[num_pages:] for page_ids in node.page_ids]
        head.children[node.key[: self._key_bytes]] = node
        return head

    def _truncate(self, leaf: Node, num_pages: int) -> None:
        assert leaf.parent is not None
        self._on_evict(leaf.page_ids[0][num_pages:])
        for pool, page_ids in zip(self._pools, leaf.page_ids, strict=True):
            pool.release(page_ids[num_pages:])
            del page_ids[num_pages:]
        if num_pages:
            leaf.key, leaf.depth = leaf.key[: num_pages * self._key_bytes], leaf.parent.depth + num_pages
        else:
            del leaf.parent.children[leaf.key[: self._key_bytes]], self._unpinned[leaf]


def path_up(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield node
        node = node.parent
