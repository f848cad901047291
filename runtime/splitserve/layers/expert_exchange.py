"""How tokens meet their experts, when those are divided among ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splitserve.distributed.peers import ALONE, Peers
from splitserve_kernels.operands import Choices

AddChosen = Callable[[Tensor, Choices, Tensor], Tensor]  # adds this rank's results for some inputs to a residual


@dataclass(frozen=True)
class InPlace:
    """All ranks have the same tokens, and a slice of every expert."""

    parts: Peers = ALONE

    def __call__(
        self, add_chosen: AddChosen, inputs: Tensor, choices: Choices, residual: Tensor, pause: Callable[[], object]
    ) -> Tensor:
        return self.parts.sum(add_chosen(inputs, choices, self.parts.addend(residual)))


@dataclass(frozen=True)
class AllToAll:
    """A copy of each token goes to every rank that has any of its experts, whole or in slices, and a result comes back.

    The host has to know how many copies go where. So this waits for the device, and no graph can hold it.
    """

    parts: Peers  # that have the same tokens. Each sends a share of them
    holders: Peers
    has_whole_experts: bool

    def __call__(
        self, add_chosen: AddChosen, inputs: Tensor, choices: Choices, residual: Tensor, pause: Callable[[], object]
    ) -> Tensor:
        """It calls `pause` while the tokens are on their way, each way."""
        span = self.parts.span_of(len(inputs))
        own, holders = slice(span.start, span.stop), self.holders
        targets, copies = self._address(choices._replace(experts=choices.experts[own], weights=choices.weights[own]))
        order, num_copies = targets.flatten().argsort(stable=True), targets.shape[1]
        is_for = targets.reshape(-1, 1) == torch.arange(holders.size, device=targets.device)
        with holders.awaited():
            counts = holders.gather(is_for.sum(0)).tolist()
        num_sent, num_received = counts[holders.index], [each[holders.index] for each in counts]

        fields = inputs[own][order // num_copies], copies.experts[order], copies.weights[order]
        arrive = holders.start_exchange(
            torch.cat([each.view(torch.uint8) for each in fields], 1), num_sent, num_received
        )
        pause()
        arrived = arrive().split([each.shape[1] * each.itemsize for each in fields], 1)
        values, experts, weights = (_as_type(*pair) for pair in zip(arrived, fields, strict=True))
        results = torch.zeros_like(values)
        if len(values):
            add_chosen(values, Choices(experts, weights, copies.num_experts), results)

        come_back = holders.start_exchange(results, num_received, num_sent)
        pause()
        by_token = come_back()[order.argsort()].view(len(span), num_copies, inputs.shape[1])
        self.parts.addend(residual)[own] += by_token.sum(1, dtype=torch.float32)
        return self.parts.sum(residual)

    def _address(self, choices: Choices) -> tuple[Tensor, Choices]:
        """The rank that each copy goes to, [token, copy], and what it asks of that rank, one copy after the other."""
        experts, weights, num_experts = choices
        size = self.holders.size
        if self.has_whole_experts:
            num_held = num_experts // size
            return experts // num_held, Choices((experts % num_held).view(-1, 1), weights.view(-1, 1), num_held)
        targets = torch.arange(size, device=experts.device).expand(len(experts), size)
        return targets, Choices(experts.repeat_interleave(size, 0), weights.repeat_interleave(size, 0), num_experts)


def _as_type(data: Tensor, like: Tensor) -> Tensor:
    values = like.new_empty(len(data), like.shape[1])
    values.view(torch.uint8).copy_(data)
    return values
