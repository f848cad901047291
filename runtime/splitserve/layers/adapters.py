"""The device memory of low-rank adapters: a *slot* for each that a step may use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from splitserve.layers.cuts import OUTPUTS, Cut
from splitserve.layers.weights import projections
from splitserve_kernels.operands import RANK_BLOCK, AdapterWeights


class Factors(NamedTuple):
    """An adapter adds `scale` x `up` @ `down` to one matrix of the model."""

    down: Tensor  # [rank, input channel]
    up: Tensor  # [output channel, rank]
    scale: float

    def cut(self, cut: Cut | None) -> "Factors":
        """As that matrix is."""
        if cut is None:
            return self
        return self._replace(up=cut.take(self.up)) if cut.axis == OUTPUTS else self._replace(down=cut.take(self.down))


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter in host memory, laid out as a slot is, so that one copy fills the slot."""

    values: Tensor  # [rank block, value]
    num_blocks: Tensor  # [projection, 1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class AdapterLayout:
    """Where the factors of each projection lie within a block of ranks. A lower rank takes fewer blocks."""

    def __init__(self, model: nn.Module, targets: Collection[str]) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}  # of the matrices that may be adapted, by their names
        self.layers: dict[nn.Module, dict[str, tuple[int, int]]] = {}
        for path, layer in projections(model).items():
            shapes = layer.stored_shapes(path)
            if ".experts." in next(iter(shapes)):  # their kernel takes no adapter
                continue
            if targeted := {name: shape for name, shape in shapes.items() if name.rpartition(".")[2] in targets}:
                self.shapes |= targeted
                self.layers[layer] = shapes
        self._sizes = [RANK_BLOCK * sum(map(sum, shapes.values())) for shapes in self.layers.values()]
        self.block_size = sum(self._sizes)

    def views(self, values: Tensor, num_blocks: Tensor) -> dict[nn.Module, AdapterWeights]:
        """Of `values`, [slot, rank block, value], and `num_blocks`, [projection, slot]."""
        views = {}
        for (layer, shapes), own, counts in zip(
            self.layers.items(), values.split_with_sizes(self._sizes, 2), num_blocks, strict=True
        ):
            widths = tuple(width for width, _ in shapes.values())
            down, up = own.tensor_split([own.shape[2] - RANK_BLOCK * sum(widths)], 2)
            down, up = down.unflatten(2, (len(widths), RANK_BLOCK, -1)), up.unflatten(2, (RANK_BLOCK, -1))
            views[layer] = AdapterWeights(down, up, counts, widths)
        return views

    def pack(self, factors: Mapping[str, Factors], dtype: torch.dtype, *, pins: bool) -> PackedAdapter:
        max_blocks = blocks_for(max(len(each.down) for each in factors.values()) if factors else 1)
        values = torch.zeros(1, max_blocks, self.block_size, dtype=dtype, pin_memory=pins)
        num_blocks = torch.zeros(len(self.layers), 1, dtype=torch.int32, pin_memory=pins)
        for layer, weights in self.views(values, num_blocks).items():
            for part, (name, ups) in enumerate(
                zip(self.layers[layer], weights.up.split(weights.widths, 3), strict=True)
            ):
                if name in factors:
                    down, up, scale = factors[name]
                    for block, rows in enumerate(down.split(RANK_BLOCK)):
                        weights.down[0, block, part, : len(rows)] = rows
                    for block, rows in enumerate((up.float() * scale).T.split(RANK_BLOCK)):
                        ups[0, block, : len(rows)] = rows
                    weights.num_blocks.clamp_(min=blocks_for(len(down)))
        return PackedAdapter(values[0], num_blocks)


class SlotMemory:
    def __init__(
        self, layout: AdapterLayout, num_slots: int, max_rank: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.num_slots = num_slots
        self._values = torch.zeros(num_slots, blocks_for(max_rank), layout.block_size, dtype=dtype, device=device)
        # Padded, since a kernel compiles anew for a pointer of another alignment.
        self._num_blocks = torch.zeros(len(layout.layers), -(-num_slots // 4) * 4, dtype=torch.int32, device=device)
        self.weights = layout.views(self._values, self._num_blocks)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def fill(self, slot: int, adapter: PackedAdapter) -> None:
        """It happens after the steps that are queued, and the host does not wait."""
        device = self._values.device
        self._values[slot, : len(adapter.values)].copy_(adapter.values, non_blocking=device.type == "cuda")
        self._num_blocks[:, slot : slot + 1] = adapter.num_blocks.to(device, non_blocking=device.type == "cuda")


def blocks_for(rank: int) -> int:
    return -(-rank // RANK_BLOCK)
