"""The end of a round of speculation: finding the drafts that the model has confirmed, and keeping their KV."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.fp8_cache_twin import indexable
from splitserve_kernels.operands import Batch, Rows, Tree, Verdict


@triton.jit
def _accept_drafts(
    entry_rows: tl.tensor,
    lengths: tl.tensor,
    token_ids: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    samples: tl.tensor,
    answers: tl.tensor,
    paths: tl.tensor,
    row_tokens: tl.tensor,
    num_known: tl.tensor,
    num_computed: tl.tensor,
    row_tokens_stride: tl.tensor,
    NUM_NODES: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, nodes = tl.program_id(0), tl.arange(0, BLOCK)
    first, inside = entry * NUM_NODES, nodes < NUM_NODES
    sample, depth = tl.load(samples + first + nodes, inside, other=-1), tl.load(depths + first + nodes, inside, other=0)
    expected = tl.load(samples + first + tl.load(parents + first + nodes, inside, other=0))
    is_wrong = (nodes > 0) & ((tl.load(token_ids + first + nodes, inside, other=0) != expected) | (sample < 0))
    wrong_bits = tl.sum(is_wrong.to(tl.int64) << nodes.to(tl.int64))
    is_accepted = inside & ((tl.load(ancestors + first + nodes, inside, other=0) & wrong_bits) == 0)
    num_accepted, last = tl.max(tl.where(is_accepted, depth, -1), 0, return_indices=True)
    is_on_path = inside & (((tl.load(ancestors + first + last) >> nodes.to(tl.int64)) & 1) != 0)
    is_past_path = (nodes > num_accepted) & (nodes < NUM_LEVELS)

    answers += entry * (NUM_LEVELS + 1)
    tl.store(answers, num_accepted + 1)
    tl.store(answers + 1 + depth, sample, is_on_path)
    tl.store(answers + 1 + nodes, 0, is_past_path)
    tl.store(paths + entry * NUM_LEVELS + depth, nodes, is_on_path)
    tl.store(paths + entry * NUM_LEVELS + nodes, last, is_past_path)

    row, root = tl.load(entry_rows + entry).to(tl.int64), tl.load(lengths + entry) - NUM_NODES
    if root >= 0:
        tl.store(row_tokens + row * row_tokens_stride + root + 1 + depth, tl.maximum(sample, 0), is_on_path)
        tl.store(num_computed + row, root + num_accepted + 1)
        tl.store(num_known + row, root + num_accepted + 2)


def accept_drafts(batch: Batch, tree: Tree, samples: torch.Tensor, rows: Rows) -> Verdict:
    """Append to each row the `samples`, [entry, node], on the longest path whose drafts are their parents' samples.

    A node whose sample is negative is not accepted, unless it is the root.
    """
    num_entries, num_nodes = samples.shape
    verdict = Verdict(samples.new_empty(num_entries, tree.depth + 2), samples.new_empty(num_entries, tree.depth + 1))
    _accept_drafts[(num_entries,)](
        batch.entries.rows,
        batch.lengths,
        tree.token_ids,
        tree.parents,
        tree.depths,
        tree.ancestors,
        samples,
        *verdict,
        rows.tokens,
        rows.num_known,
        rows.num_computed,
        rows.tokens.stride(0),
        NUM_NODES=num_nodes,
        NUM_LEVELS=tree.depth + 1,
        BLOCK=triton.next_power_of_2(num_nodes),
        num_warps=1,
    )
    return verdict


@triton.jit(do_not_specialize=["num_pages"])
def _compact_paths(
    memory: tl.tensor,
    slots: tl.tensor,
    paths: tl.tensor,
    num_pages: tl.tensor,
    NUM_NODES: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """A part is the keys or the values of one head."""
    layer, part, entry = (tl.program_id(0) // NUM_PARTS).to(tl.int64), tl.program_id(0) % NUM_PARTS, tl.program_id(1)
    levels, channels = tl.arange(0, BLOCK_LEVELS)[:, None], tl.arange(0, BLOCK_WIDTH)[None, :]
    nodes = tl.load(paths + entry * NUM_LEVELS + levels, levels < NUM_LEVELS, other=0)
    source = tl.load(slots + entry * NUM_NODES + nodes, nodes > levels, other=-1).to(tl.int64)
    target = tl.load(slots + entry * NUM_NODES + levels, nodes > levels, other=-1).to(tl.int64)
    memory += (layer * num_pages * NUM_PARTS + part) * PAGE_SIZE * WIDTH + channels
    mask = (source >= 0) & (channels < WIDTH)
    moved = tl.load(memory + (source // PAGE_SIZE * NUM_PARTS * PAGE_SIZE + source % PAGE_SIZE) * WIDTH, mask)
    tl.debug_barrier()  # one level's target may be another's source
    tl.store(memory + (target // PAGE_SIZE * NUM_PARTS * PAGE_SIZE + target % PAGE_SIZE) * WIDTH, moved, mask)


def compact_paths(memory: torch.Tensor, slots: torch.Tensor, paths: torch.Tensor) -> None:
    """Move the KV of each path's nodes to its entry's first `slots`. `memory` is [layer, page, ..., token, channel]."""
    (num_layers, num_pages, *_, page_size, width), (num_entries, num_levels) = memory.shape, paths.shape
    num_parts = memory.stride(1) // (page_size * width)
    _compact_paths[(num_layers * num_parts, num_entries)](
        indexable(memory),
        slots,
        paths,
        num_pages,
        NUM_NODES=len(slots) // num_entries,
        NUM_LEVELS=num_levels,
        NUM_PARTS=num_parts,
        PAGE_SIZE=page_size,
        WIDTH=width,
        BLOCK_LEVELS=triton.next_power_of_2(num_levels),
        BLOCK_WIDTH=triton.next_power_of_2(width),
    )
