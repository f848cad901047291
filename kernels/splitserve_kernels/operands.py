"""The bundles of tensors that kernels and their twins take. Integers are int32 unless a comment says otherwise."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

RANK_BLOCK = 16  # an adapter's rank is padded to a multiple of this


@dataclass(frozen=True)
class Rows:
    """The device state of running requests, one row each."""

    tokens: Tensor  # [row, position]
    num_known: Tensor  # [row]: tokens in the row
    num_computed: Tensor  # [row]: how many of them have KV
    num_prompt_tokens: Tensor  # [row]
    page_tables: Tensor  # [group, row, page index]
    temperature: Tensor  # [row] float32; 0 is greedy
    top_k: Tensor  # [row]; 0 is no limit
    top_p: Tensor  # [row] float32
    min_p: Tensor  # [row] float32
    noise_key: Tensor  # [row, 2]
    page_size: int


class FreshPrompt(NamedTuple):
    """An entry that the host knows to start at position 0."""

    entry: int
    first_token: int
    num_tokens: int


@dataclass(frozen=True)
class Entries:
    """The host's whole input to a step: which rows advance, and by how many tokens.

    Entries of one token come first, so that for them the entry's index is the token's too. A CUDA graph has fixed
    sizes, which it pads with entries of no token at the end, and with tokens that belong to no entry.
    """

    rows: Tensor  # [entry]
    token_starts: Tensor  # [entry + 1]
    num_tokens: int
    max_decodes: int  # at least the number of entries of one token
    max_prefills: int  # at least the number of longer ones
    fresh_prompts: tuple[FreshPrompt, ...] = ()  # a hint, which may leave any out

    def __len__(self) -> int:
        return self.rows.shape[0]

    def of_tokens(self) -> Tensor:
        """[token]: its entry. Padding gets one past the last."""
        tokens = torch.arange(self.num_tokens, dtype=torch.int32, device=self.rows.device)
        return torch.searchsorted(self.token_starts[1:], tokens, right=True)

    def rows_of_tokens(self) -> Tensor:
        """[token]: its entry's row. Padding gets the last entry's."""
        return self.rows.index_select(0, self.of_tokens().clamp_(max=len(self) - 1))


@dataclass(frozen=True)
class Batch:
    """What the device derives from `Entries` and `Rows`."""

    entries: Entries
    lengths: Tensor  # [entry]: the row's computed tokens after this step; 0 for padding
    last_tokens: Tensor  # [entry]: the index of its last token
    token_ids: Tensor  # [token]
    positions: Tensor  # [token]
    slots: Tensor  # [group, token]: page id x page size + offset; -1 for padding and for entries of one token
    # For entries of draft tokens, which are all equally long. Their tokens are the last of the row's draft slots.
    ancestors: Tensor | None = None  # [token] int64: a bit for each draft slot that it sees, its own included
    num_draft_slots: int = 0


class Tree(NamedTuple):
    """Each entry's drafts. All are contiguous, [entry, node], with the root first and parents before children."""

    token_ids: Tensor  # the root's is the row's last known one
    parents: Tensor
    depths: Tensor
    ancestors: Tensor  # as in a batch
    depth: int  # no node is deeper


class Verdict(NamedTuple):
    answers: Tensor  # [entry, 2 + depth]: how many tokens its row has gained, then those
    paths: Tensor  # [entry, 1 + depth]: the nodes that they were drawn at; the last is repeated


@dataclass(frozen=True)
class GroupBatch:
    """A batch as one cache group sees it. One layer's cache is [page, keys or values, KV head, token, channel]."""

    batch: Batch
    page_table: Tensor  # [row, page index]
    slots: Tensor  # [token]
    page_size: int
    num_kv_heads: int
    head_bytes: int  # of one key, as it is computed
    is_fp8: bool = False
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    prompt_lengths: Tensor | None = None  # [row]

    def used_page_table(self, num_entries: int) -> Tensor:
        """[entry, page index] for the first entries, only as wide as the longest needs. It waits for the device."""
        longest = max(self.batch.lengths[:num_entries].tolist(), default=0)
        return self.page_table[:, : -(-longest // self.page_size)][self.batch.entries.rows[:num_entries]]


class Labels(NamedTuple):
    """A layer's copy of the heavy channels of its keys, in the type of its cache."""

    pages: Tensor  # [page, KV head, token, label channel]
    channels: Tensor  # [KV head, label channel]: the key's channel that each is
    page_table: Tensor  # [row, page index]
    slots: Tensor  # [token]


class Spans(NamedTuple):
    """For each token, the row and the positions that it attends to."""

    rows: Tensor
    starts: Tensor
    ends: Tensor


class Sights(NamedTuple):
    """The pictures of its row that each token attends to. They lie one after the other in the row's page table."""

    firsts: Tensor  # [token]
    ends: Tensor  # [token]
    min_tiles: Tensor  # [token]: it sees at least so many of each, though the last may be blank
    tile_counts: Tensor  # [row, picture]
    picture_tokens: int  # from one picture's first position to the next one's
    tile_patches: int  # the positions that each tile fills


class AdapterWeights(NamedTuple):
    """What all slots hold for one projection. In both tensors, blocks lie one stride apart, across slots too."""

    down: Tensor  # [slot, rank block, part, rank, input channel]
    up: Tensor  # [slot, rank block, rank, output channel], scaled
    num_blocks: Tensor  # [slot]: those that its adapter fills here
    widths: tuple[int, ...]  # of the parts that are stacked in the outputs


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class KvScales(NamedTuple):
    """An FP8 cache holds keys and values divided by these. Any other ignores them."""

    key: float = 1.0
    value: float = 1.0


class Scoring(NamedTuple):
    """How the product of a query and a key becomes their score."""

    scale: float | None = None  # None is 1 / sqrt(channels)
    cap: float | None = None  # which a tanh keeps the score under


class Rotary(NamedTuple):
    """What happens to queries, keys and values between their projection and attention."""

    cos_sin: Tensor  # [position, channel] float32: a half of cosines, then a half of sines
    query_norm: Norm | None = None  # both norms or neither, with one eps
    key_norm: Norm | None = None
    kv_scales: KvScales = KvScales()
    scoring: Scoring = Scoring()


class Rotated(NamedTuple):
    """The tokens of a step, ready for attention: [token, head, channel] each. They are rounded as the cache's are."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    kv_scales: KvScales = KvScales()  # of the cache
    scoring: Scoring = Scoring()


class LatentRotary(NamedTuple):
    """What happens to a token's latent, its shared key and its queries between their projection and attention."""

    cos_sin: Tensor
    norm: Norm  # of the latent
    is_interleaved: bool  # whether neighbouring channels rotate together, and not those half a head apart
    scale: float  # of the scores


class Routing(NamedTuple):
    """How tokens choose their experts."""

    num_experts: int
    num_chosen: int
    num_groups: int = 1  # of neighbouring experts
    num_chosen_groups: int = 1
    is_sigmoid: bool = False  # not a softmax. A group then counts by its two best experts, and not by its best
    is_normalised: bool = False  # the chosen weights sum to `scale`
    scale: float = 1.0


class Choices(NamedTuple):
    experts: Tensor  # [token, place]
    weights: Tensor  # [token, place] float32
    num_experts: int
