"""The layers that turn a prompt's hidden states into one vector. They compute in float32."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.layers.weights import uninitialised
from splitserve_kernels.operands import Batch

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Dense(nn.Module):
    """Too small to be worth quantizing or adapting, and so no `Projection`."""

    def __init__(self, num_inputs: int, num_outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = uninitialised(num_outputs, num_inputs, dtype=dtype)
        self.bias = uninitialised(num_outputs, dtype=dtype) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight.float(), None if self.bias is None else self.bias.float())


class Normalize(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return functional.normalize(inputs, dim=1)


class NoHead(nn.Module):
    """Takes the place of the output layer in a model that draws no token, and gives no logits."""

    def forward(self, hidden: Tensor, context: object, norm: object = None) -> Tensor:
        return hidden[:, :0]


class Pooler:
    """Keeps a running result for each row, so that a prompt may come in several steps."""

    def __init__(self, modes: Sequence[Mode], head: nn.Module, num_rows: int, width: int, device: torch.device) -> None:
        self.needs_every_token = set(modes) != {"lasttoken"}
        self._head: Callable[[Tensor], Tensor] = head.to(device)
        self._so_far = {mode: torch.zeros(num_rows, width, device=device) for mode in modes}

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[entry, channel], for each row's tokens so far. `hidden` is [token, channel] if it needs every token."""
        if not self.needs_every_token:
            return self._head(hidden.float())
        hidden = hidden.float()
        return self._head(torch.cat([self._pool(mode, hidden, batch) for mode in self._so_far], dim=1))

    def _pool(self, mode: Mode, hidden: Tensor, batch: Batch) -> Tensor:
        rows, starts = batch.entries.rows, batch.entries.token_starts
        earlier, lengths = self._so_far[mode][rows], batch.lengths[:, None].float()
        if mode == "lasttoken":
            return hidden[batch.last_tokens]
        if mode == "cls":
            new, joined = hidden[starts[:-1]], earlier
        elif mode == "max":
            new = torch.segment_reduce(hidden, "max", offsets=starts, unsafe=True)
            joined = new.maximum(earlier)
        else:
            terms = hidden * (batch.positions[:, None] + 1) if mode == "weightedmean" else hidden
            new = torch.segment_reduce(terms, "sum", offsets=starts, unsafe=True)
            joined = new + earlier
        self._so_far[mode][rows] = pooled = torch.where(batch.positions[starts[:-1], None] == 0, new, joined)
        divisors = {
            "mean": lengths,
            "mean_sqrt_len_tokens": lengths.sqrt(),
            "weightedmean": lengths * (lengths + 1) / 2,
        }
        return pooled / divisors.get(mode, 1)
