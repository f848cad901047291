"""Pipeline parallelism: what stands in a model's list of layers for those of other stages."""

import torch
from torch import Tensor, nn

from splitserve.distributed.peers import Peers
from splitserve.layers.attention import caching_layers
from splitserve.layers.context import StepContext


class Elsewhere(nn.Module):
    """It keeps the layer's attention, without weights, so that all stages know the same cache groups."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.caching = nn.ModuleList(kept := caching_layers(layer))
        for each in kept:
            each.leave()

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        return context.keep_last_tokens(hidden) if last_tokens_only else hidden


class Crossing(Elsewhere):
    """Beside the hidden states, whatever was tapped before the layer `boundary` crosses from stage to stage."""

    def __init__(self, layer: nn.Module, stages: Peers, boundary: int) -> None:
        super().__init__(layer)
        self._stages, self._boundary = stages, boundary

    def _cargo(self, hidden: Tensor, context: StepContext) -> list[Tensor]:
        return [hidden, *(tap for layer, tap in context.taps.items() if layer < self._boundary)]


class Inlet(Crossing):
    """Comes right before a stage's own layers."""

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        cargo = self._cargo(hidden, context)
        received = self._stages.receive(hidden.new_empty(len(cargo), *hidden.shape), self._stages.index - 1)
        for place, values in zip(cargo, received, strict=True):
            place.copy_(values)
        return hidden


class Outlet(Crossing):
    """Comes right after them."""

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        self._stages.send(torch.stack(self._cargo(hidden, context)), self._stages.index + 1)
        return super().forward(hidden, context, last_tokens_only)


class Blank(nn.Module):
    """For an embedding or an output layer whose results a stage never reads. It gives memory, and no values."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(0, dtype=dtype, device="meta"), persistent=False)
        self._width = width

    def forward(self, inputs: Tensor, context: object = None, norm: object = None) -> Tensor:
        return self.weight.new_empty(len(inputs), self._width)
