"""Prefill attention that gives the long heads of fresh prompts to cuDNN, and all the rest to our Triton kernel.

cuDNN is the faster of the two on long sequences, but it builds a plan for each length, which takes far longer than a
step. So it sees only a few lengths, all of which a warm-up can run. Causality makes that possible: the first tokens
of a prompt do not depend on the later ones.
"""

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitserve_kernels.operands import FreshPrompt, GroupBatch, Rotated
from splitserve_kernels.prefill_attention import PrefillAttention

PLANNED_LENGTHS = (2048, 4096, 6144, 8192, 16384)


def planned_length(num_tokens: int) -> int:
    """How many leading tokens of a fresh prompt cuDNN takes."""
    return max((length for length in PLANNED_LENGTHS if length <= num_tokens), default=0)


class CudnnPrefillAttention:
    def __init__(self, group: GroupBatch) -> None:
        entries = group.batch.entries
        self._heads = [
            prompt._replace(num_tokens=length)
            for prompt in entries.fresh_prompts
            if (length := planned_length(prompt.num_tokens))
        ]
        is_whole_step = [head.num_tokens for head in self._heads] == [entries.num_tokens]
        self._rest = None if is_whole_step else PrefillAttention(group, self._num_skipped(entries.rows))

    def __call__(self, rotated: Rotated, cache: torch.Tensor) -> torch.Tensor:
        if self._rest is None:
            return _attend(rotated, self._heads[0]).contiguous()
        outputs = self._rest(rotated, cache)
        for head in self._heads:
            outputs[head.first_token : head.first_token + head.num_tokens] = _attend(rotated, head)
        return outputs

    def _num_skipped(self, rows: torch.Tensor) -> torch.Tensor:
        num_skipped = torch.zeros_like(rows)
        for head in self._heads:
            num_skipped[head.entry].fill_(head.num_tokens)
        return num_skipped


def _attend(rotated: Rotated, head: FreshPrompt) -> torch.Tensor:
    tokens = slice(head.first_token, head.first_token + head.num_tokens)
    queries, keys, values = (tensor[tokens].transpose(0, 1)[None] for tensor in rotated[:3])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        outputs = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return outputs[0].transpose(0, 1)
