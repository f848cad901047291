"""The two ends of a step: deriving its tokens, positions and slots from the rows, and advancing the rows after it."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, wait_for_inputs
from splitserve_kernels.operands import Batch, Entries, Rows

BLOCK_TOKENS = 1024
BLOCK_ENTRIES = 128


@triton.jit(do_not_specialize=["num_tokens", "slots_stride"])
def _prepare_batch(
    entry_rows: tl.tensor,
    token_starts: tl.tensor,
    row_tokens: tl.tensor,
    num_computed: tl.tensor,
    page_tables: tl.tensor,
    lengths: tl.tensor,
    last_tokens: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    slots_stride: tl.tensor,
    row_tokens_stride: tl.tensor,
    group_stride: tl.tensor,
    page_table_stride: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    row = tl.load(entry_rows + entry).to(tl.int64)
    start, end = tl.load(token_starts + entry), tl.load(token_starts + entry + 1)
    first_position = tl.load(num_computed + row, end > start, other=0)
    tl.store(lengths + entry, first_position + end - start)
    tl.store(last_tokens + entry, tl.maximum(end - 1, 0))

    padded_end = tl.where(entry == tl.num_programs(0) - 1, num_tokens, end)  # the last entry clears the padding
    for first in range(start, padded_end, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        real, written = tokens < end, tokens < padded_end
        position = tl.where(real, first_position + tokens - start, 0)
        tl.store(positions + tokens, position, written)
        tl.store(token_ids + tokens, tl.load(row_tokens + row * row_tokens_stride + position, real, other=0), written)
        has_slot = tokens < tl.where(end - start > 1, end, start)
        for group in tl.static_range(NUM_GROUPS):
            page_ids = page_tables + group * group_stride + row * page_table_stride
            slot = tl.load(page_ids + position // PAGE_SIZE, has_slot, other=0) * PAGE_SIZE + position % PAGE_SIZE
            tl.store(slots + group * slots_stride + tokens, tl.where(has_slot, slot, -1), written)


def prepare_batch(entries: Entries, rows: Rows) -> Batch:
    num_groups, num_tokens, empty = rows.page_tables.shape[0], entries.num_tokens, entries.rows.new_empty
    batch = Batch(
        entries,
        lengths=empty(len(entries)),
        last_tokens=empty(len(entries)),
        token_ids=empty(num_tokens),
        positions=empty(num_tokens),
        # Triton compiles anew for a pointer of another alignment, so each group's slots start on a multiple of 16.
        slots=empty(num_groups, triton.cdiv(num_tokens, 16) * 16)[:, :num_tokens],
    )
    _prepare_batch[(len(entries),)](
        entries.rows,
        entries.token_starts,
        rows.tokens,
        rows.num_computed,
        rows.page_tables,
        batch.lengths,
        batch.last_tokens,
        batch.token_ids,
        batch.positions,
        batch.slots,
        num_tokens,
        batch.slots.stride(0),
        rows.tokens.stride(0),
        *rows.page_tables.stride()[:2],
        NUM_GROUPS=num_groups,
        PAGE_SIZE=rows.page_size,
        BLOCK=BLOCK_TOKENS,
    )
    return batch


@triton.jit(do_not_specialize=["num_entries"])
def _advance_rows(
    entry_rows: tl.tensor,
    lengths: tl.tensor,
    sampled: tl.tensor,
    row_tokens: tl.tensor,
    num_known: tl.tensor,
    num_computed: tl.tensor,
    num_entries: tl.tensor,
    row_tokens_stride: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    entries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(lengths + entries, entries < num_entries, other=0)
    real = length > 0
    row = tl.load(entry_rows + entries, real, other=0).to(tl.int64)
    caught_up = real & (length == tl.load(num_known + row, real))
    wait_for_inputs(CHAINED)
    tl.store(row_tokens + row * row_tokens_stride + length, tl.load(sampled + entries, caught_up), caught_up)
    tl.store(num_known + row, length + 1, caught_up)
    tl.store(num_computed + row, length, real)


def advance_rows(batch: Batch, sampled: torch.Tensor, rows: Rows) -> None:
    """Count the batch's tokens as computed, and append `sampled`, [entry], to each row that has caught up."""
    num_entries = len(batch.entries)
    _advance_rows[(triton.cdiv(num_entries, BLOCK_ENTRIES),)](
        batch.entries.rows,
        batch.lengths,
        sampled,
        rows.tokens,
        rows.num_known,
        rows.num_computed,
        num_entries,
        rows.tokens.stride(0),
        BLOCK=BLOCK_ENTRIES,
        **chained(),
    )
