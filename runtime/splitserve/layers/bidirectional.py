"""Attention in which each token sees its whole prompt. Nothing is cached, so a step must hold whole prompts."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitserve_kernels.operands import Batch

MAX_LENGTH_RATIO = 1.3  # of prompts that are padded to one length
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each shape


class Bucket(NamedTuple):
    """Neighbouring prompts of about one length."""

    tokens: Tensor  # [prompt, position]: indices within the step
    is_real: Tensor  # [prompt, 1, 1, position]
    prompts: Tensor  # this and the next are [token]: where each lies in `tokens`
    positions: Tensor


class BidirectionalAttention:
    """Planned once a step, then run by each layer. It never waits for the device."""

    def __init__(self, batch: Batch) -> None:
        prompts = batch.entries.fresh_prompts
        assert len(prompts) == len(batch.entries), "a prompt was cut, or began with a cached prefix"
        self._buckets = []
        for _, alike in itertools.groupby(prompts, lambda prompt: int(math.log(prompt.num_tokens, MAX_LENGTH_RATIO))):
            entries, first_tokens, sizes = zip(*alike, strict=True)
            own = slice(entries[0], entries[-1] + 1)
            starts, lengths = batch.entries.token_starts[own, None], batch.lengths[own, None]
            offsets = torch.arange(max(sizes), device=lengths.device)
            bucket = Bucket(
                starts + offsets.minimum(lengths - 1),
                (offsets < lengths)[:, None, None],
                torch.repeat_interleave(lengths[:, 0], output_size=sum(sizes)),
                batch.positions[first_tokens[0] : first_tokens[0] + sum(sizes)],
            )
            self._buckets.append(bucket)

    def __call__(self, qkv: Tensor, num_heads: int) -> Tensor:
        """From [token, queries + keys + values] to [token, queries]."""
        heads = qkv.unflatten(1, (3, num_heads, -1))
        outputs = []
        with sdpa_kernel(BACKENDS):
            for bucket in self._buckets:
                queries, keys, values = heads[bucket.tokens].permute(2, 0, 3, 1, 4)
                attended = functional.scaled_dot_product_attention(queries, keys, values, bucket.is_real)
                outputs.append(attended.transpose(1, 2)[bucket.prompts, bucket.positions])
        return torch.cat(outputs).flatten(1)
