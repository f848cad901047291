"""Attention by FlashInfer, which is an extra. It compiles its kernels with nvcc when it first meets them.

Decode uses its XQA kernel, which reads lengths and page tables from the device, and so fits a CUDA graph. Prefill is
planned on the host, so a step with a prompt waits for the one before it.
"""

import dataclasses
import functools
from typing import Any

import flashinfer
import torch

from splitserve_kernels.operands import GroupBatch, Rotary, Rotated
from splitserve_kernels.rope import rotate_and_store

WORKSPACE_BYTES = 128 * 2**20


class FlashInferPrefill:
    def __init__(self, group: GroupBatch) -> None:
        entries = group.batch.entries
        token_starts = entries.token_starts.cpu()
        num_decodes = int((token_starts.diff() == 1).sum())
        lengths = group.batch.lengths[num_decodes:].cpu()
        num_pages = (lengths + group.page_size - 1) // group.page_size
        rows = zip(entries.rows[num_decodes:].tolist(), num_pages.tolist(), strict=True)
        self._group = group
        self._first_token = num_decodes
        self._layout = (
            token_starts[num_decodes:] - num_decodes,
            torch.nn.functional.pad(num_pages.cumsum(0), (1, 0)).int(),
            torch.cat([group.page_table[row, :count] for row, count in rows]),
            (lengths - 1) % group.page_size + 1,
        )
        self._wrapper: Any = None
        self._num_planned_heads = 0

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        group, queries = self._group, rotated.queries
        _, num_heads, head_dim = queries.shape
        if num_heads != self._num_planned_heads:  # a draft model may share the group, with other query heads
            self._num_planned_heads = num_heads
            self._wrapper = _prefill_wrapper(queries.device, group.page_table.data_ptr())
            sizes = (num_heads, group.num_kv_heads, head_dim, group.page_size)
            self._wrapper.plan(*self._layout, *sizes, causal=True, q_data_type=queries.dtype)
        outputs = queries.new_empty(queries.shape)
        self._wrapper.run(queries[self._first_token :], cache, out=outputs[self._first_token :], enable_pdl=False)
        return outputs


class FlashInferDecode:
    """Padding attends to one slot of its row, and stores nothing."""

    def __init__(self, group: GroupBatch, every_entry: bool) -> None:
        batch, page_size = group.batch, group.page_size
        count = len(batch.entries) if every_entry else batch.entries.max_decodes
        self._page_table = group.page_table.index_select(0, batch.entries.rows[:count])
        self._lengths = batch.lengths[:count].clamp(min=1)
        positions = self._lengths - 1
        pages = self._page_table.gather(1, (positions // page_size).long()[:, None])[:, 0]
        slots = torch.where(batch.lengths[:count] > 0, pages * page_size + positions % page_size, -1)
        self._group = dataclasses.replace(group, batch=dataclasses.replace(batch, positions=positions), slots=slots)

    def __call__(self, qkv: torch.Tensor, rotary: Rotary, cache: torch.Tensor, outputs: torch.Tensor) -> None:
        count = len(self._lengths)
        queries = rotate_and_store(qkv[:count], rotary, cache, self._group).queries.contiguous()
        flashinfer.decode.xqa_batch_decode_with_kv_cache(
            queries,
            cache,
            _decode_workspace(queries.device),
            self._page_table,
            self._lengths,
            self._page_table.shape[1] * self._group.page_size,
            bmm1_scale=queries.shape[-1] ** -0.5,
            out=outputs[:count],
            kv_layout="HND",
            enable_pdl=False,
        )


@functools.lru_cache(maxsize=2)
def _prefill_wrapper(device: torch.device, page_table_address: int) -> Any:
    """One for each cache group, since it holds the plan of the current step."""
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")


@functools.cache
def _decode_workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
