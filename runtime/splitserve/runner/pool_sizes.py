"""Shares the memory for KV between a model's full layers and its sliding ones."""

from dataclasses import dataclass

import torch
from torch import nn

from splitserve.cache.sliding import max_claim
from splitserve.options import RunnerOptions
from splitserve.runner.kv_pool import bytes_per_page, layers_by_kind

MIN_DEFAULT_RATIO = 0.15
DEFAULT_WINDOWS_PER_CONTEXT = 4


@dataclass(frozen=True)
class PoolSizes:
    full_page_bytes: int
    sliding_page_bytes: int = 0
    ratio: float = 0.0  # of sliding pages to full ones
    max_claim: int = 0

    @classmethod
    def of(cls, model: nn.Module, options: RunnerOptions, context_length: int, dtype: torch.dtype) -> "PoolSizes":
        # A stage may have no layer of a group, and still counts its pages.
        *others, last = (max(each, 1) for each in bytes_per_page(model, options.page_size, dtype))
        window = list(layers_by_kind(model))[-1].window
        if not (others and window) or options.disable_hybrid_swa_memory:
            return cls(sum(others) + last)
        default = min(max(DEFAULT_WINDOWS_PER_CONTEXT * window / context_length, MIN_DEFAULT_RATIO), 1)
        return cls(sum(others), last, options.swa_full_tokens_ratio or default, max_claim(window, options.page_size))

    def full_pages_within(self, num_bytes: int) -> int:
        full, sliding = self.full_page_bytes, self.sliding_page_bytes
        num_bytes -= sliding  # for the page that stands for none
        # However low the ratio, there is a whole window for one request.
        with_one_window = max((num_bytes - self.max_claim * sliding) // full, num_bytes // (full + sliding))
        return min(int(num_bytes / (full + self.ratio * sliding)), with_one_window)

    def sliding_pages_for(self, num_full_pages: int) -> int:
        if not self.sliding_page_bytes:
            return 0
        return max(int(self.ratio * num_full_pages), min(self.max_claim, num_full_pages)) + 1
