"""Cache groups: layers whose KV has one shape and one lifetime share a pool of pages and a page table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FullAttention:
    """Keys and values of every token, kept for as long as the request runs."""

    num_kv_heads: int
    head_dim: int
    window = 0

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """What one layer stores in one page: [keys or values, head, token, channel]."""
        return (2, self.num_kv_heads, page_size, self.head_dim)


@dataclass(frozen=True)
class SlidingWindow(FullAttention):
    """The same, of which a token sees only the last `window`, its own included."""

    window: int


@dataclass(frozen=True)
class CrossAttention(FullAttention):
    """Keys and values of what an encoder has made of the prompt, so each depends on the whole of it."""


@dataclass(frozen=True)
class KeyLabels(FullAttention):
    """A few channels of every key, from which double sparsity estimates scores."""

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return (self.num_kv_heads, page_size, self.head_dim)


@dataclass(frozen=True)
class Latent:
    """One vector for each token, which all heads read as both key and value."""

    head_dim: int
    num_kv_heads = 1
    window = 0

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return (page_size, self.head_dim)


# What an attention layer declares. Layers that declare equal kinds form one group.
CacheKind = FullAttention | Latent


@dataclass(frozen=True)
class CacheGroup:
    """A group as the runner allocated it. Groups are known by their index, and pages by ids in `range(num_pages)`."""

    kind: CacheKind
    num_layers: int
    num_pages: int
    page_bytes: int  # of all the group's layers together
    slides: bool = False  # it lets go of pages behind its window. Only the last of several groups may

    def first_page_needed(self, num_tokens: int, page_size: int) -> int:
        """To go on from that many tokens, or to compute the last of them again."""
        return max(num_tokens - self.kind.window, 0) // page_size if self.slides else 0
