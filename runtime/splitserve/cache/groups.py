"""Cache groups: layers whose KV has one shape and one lifetime share a pool of pages and a page table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FullAttention:
    """Keys and values of every token, kept for as long as the request runs."""

    num_kv_heads: int
    head_dim: int

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """What one layer stores in one page: [keys or values, head, token, channel]."""
        return (2, self.num_kv_heads, page_size, self.head_dim)


# What an attention layer declares. Layers that declare equal kinds form one group.
CacheKind = FullAttention


@dataclass(frozen=True)
class CacheGroup:
    """A group as the runner allocated it. Groups are known by their index, and pages by ids in `range(num_pages)`."""

    kind: CacheKind
    num_layers: int
    num_pages: int
    page_bytes: int  # of all the group's layers together
