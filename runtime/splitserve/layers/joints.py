"""How the results of a layer that is divided among ranks come together again."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.distributed.peers import Peers


@dataclass(frozen=True)
class Joint:
    peers: Peers
    span: range  # that this rank has
    width: int  # of the whole

    def widen(self, inputs: Tensor) -> Tensor:
        """From this rank's channels to all."""
        return self.peers.sum(functional.pad(inputs, (self.span.start, self.width - self.span.stop)))

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        """Rows of a table of which this rank has the span."""
        own_ids = (ids - self.span.start).clamp_(0, len(self.span) - 1)
        is_foreign = (own_ids + self.span.start != ids)[:, None]
        return self.peers.sum(table.index_select(0, own_ids).masked_fill_(is_foreign, 0))

    def before(self, residual: Tensor | None) -> Tensor | None:
        return residual

    def after(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError


class Summed(Joint):
    """Each rank has some of the inputs."""

    def before(self, residual: Tensor | None) -> Tensor | None:
        return None if residual is None else self.peers.addend(residual)

    def after(self, outputs: Tensor) -> Tensor:
        return self.peers.sum(outputs)


class Gathered(Joint):
    """Each rank has some of the outputs, as `Peers.span_of` deals them out."""

    def after(self, outputs: Tensor) -> Tensor:
        size = self.peers.size
        lack = -(-self.width // size) - outputs.shape[1]
        gathered = self.peers.gather(functional.pad(outputs, (0, lack)) if lack else outputs)
        widths = ((index + 1) * self.width // size - index * self.width // size for index in range(size))
        return torch.cat([part[:, :width] for part, width in zip(gathered, widths, strict=True)], dim=1)
