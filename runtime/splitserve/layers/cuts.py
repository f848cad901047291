"""Which of a checkpoint's values one rank holds."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve_kernels.quantized import Matrix, Quantized

OUTPUTS, INPUTS = 0, 1  # the axes of a weight

AnyMatrix = TypeVar("AnyMatrix", Tensor, Matrix)


@dataclass(frozen=True)
class Cut:
    whole: tuple[int, ...]  # the tensor's shape
    axis: int
    spans: tuple[range, ...]  # along that, ascending
    is_stored_transposed: bool = False

    @property
    def as_stored(self) -> "Cut":
        return Cut(self.whole[::-1], 1 - self.axis, self.spans) if self.is_stored_transposed else self

    @property
    def indices(self) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop) for span in self.spans])

    def pieces_of(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.axis, span.start, len(span)) for span in self.spans]

    def take(self, whole: AnyMatrix) -> AnyMatrix:
        """A copy, so that the whole can be freed."""
        if isinstance(whole, Tensor):
            return torch.cat(self.pieces_of(whole), self.axis)
        if self.axis == OUTPUTS:
            return Quantized.stack([whole.rows(slice(span.start, span.stop)) for span in self.spans])
        try:
            return whole.channels(*self.spans)
        except ValueError as error:
            raise StartupError(f"{error}; choose another --tp-size") from None

    def fill(self, held: Tensor, whole: Tensor) -> None:
        places = held.split([len(span) for span in self.spans], self.axis)
        for place, piece in zip(places, self.pieces_of(whole), strict=True):
            place.copy_(piece)


@dataclass(frozen=True)
class Share:
    """By the names that `Decoder.own_name` gives. What it does not name, the rank holds whole."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    lacked: set[str] = field(default_factory=set)  # tensors, and modules with all that is in them

    def lacks(self, name: str) -> bool:
        return bool(self.lacked) and not self.lacked.isdisjoint(accumulate(name.split("."), "{}.{}".format))

    def whole_shape(self, name: str, held: tuple[int, int]) -> tuple[int, int]:
        """Of a projection's weight, as [output, input]."""
        cut = self.cuts.get(name)
        return held if cut is None else (cut.whole[OUTPUTS], cut.whole[INPUTS])

    def take(self, name: str, whole: AnyMatrix) -> AnyMatrix:
        """`whole` is laid out as the model's layers have it."""
        return self.cuts[name].take(whole) if name in self.cuts else whole

    def as_stored(self) -> "Share":
        """For tensors that are laid out as the checkpoint has them."""
        return replace(self, cuts={name: cut.as_stored for name, cut in self.cuts.items()})

    def outline_of(self, name: str, held: Tensor) -> Tensor:
        """A tensor with the whole's shape, and perhaps no values."""
        cut = self.cuts.get(name)
        return held if cut is None else torch.empty(cut.whole, dtype=held.dtype, device="meta")

    def fill(self, name: str, held: Tensor, whole: Tensor) -> None:
        if name in self.cuts:
            self.cuts[name].fill(held, whole)
        else:
            held.copy_(whole)
