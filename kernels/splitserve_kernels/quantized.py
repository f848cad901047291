"""The one form in which every quantized format is kept, so that one set of kernels serves them all."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Rows are padded to whole runs of this many channels. A run of 4-bit codes is the 16 bytes that one thread loads.
RUN_CHANNELS = 32


@dataclass(frozen=True)
class Quantized:
    """A matrix whose value at (row, channel) is code x scale + offset, with those of the channel's group.

    `codes` is [row, channel] in FP8 or int8, or [row, channel / 8] in int32 for four bits. Then a run has four words,
    and its channel 8 x pair + 2 x word + half lies at bit 4 x pair + 16 x half, plus 8. That is the order in which the
    tensor cores want them, two for each mask.
    """

    codes: Tensor
    scales: Tensor  # [row, group]
    offsets: Tensor | None  # like `scales`
    num_inputs: int
    group_size: int  # a multiple of a run, or of half a run for 8 bits; the last group may be short
    order: Tensor | None = None  # [channel]: the input that each channel takes, where groups are not neighbours
    rounds_inputs: bool = False  # whether large steps may round their inputs to FP8 too

    @classmethod
    def pack(
        cls, codes: Tensor, bits: int, scales: Tensor, offsets: Tensor | None = None, group_size: int | None = None
    ) -> "Quantized":
        """`codes` is [row, channel], in FP8 or as signed integers. Without `group_size`, a row is one group."""
        num_rows, num_inputs = codes.shape
        stored = codes if codes.dtype == FP8 else codes.to(torch.int8)
        padded = functional.pad(stored.view(torch.int8), (0, -num_inputs % RUN_CHANNELS)).contiguous()
        if bits <= 4:
            nibbles = (padded + 8).view(torch.uint8).view(num_rows, -1, 2, 2, 4, 2)
            pairs = (nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4).permute(0, 1, 3, 4, 2)
            stored = pairs.reshape(num_rows, -1).view(torch.int32)
        else:
            stored = padded.view(stored.dtype)
        offsets = None if offsets is None else offsets.to(scales.dtype).contiguous()
        group_size = padded.shape[1] if group_size is None or group_size >= num_inputs else group_size
        return cls(stored, scales.contiguous(), offsets, num_inputs, group_size)

    @classmethod
    def stack(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """The rows of parts that are `alike`."""
        offsets = [part.offsets for part in parts if part.offsets is not None]
        return dataclasses.replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            offsets=torch.cat(offsets) if offsets else None,
        )

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_4_bit(self) -> bool:
        return self.codes.dtype == torch.int32

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.codes, self.scales, self.offsets, self.order) if tensor is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def alike(self, other: "Quantized") -> bool:
        mine, theirs = (
            (each.codes.dtype, each.scales.dtype, each.offsets is None, each.order is None, each.group_size)
            for each in (self, other)
        )
        if mine != theirs or self.rounds_inputs != other.rounds_inputs:
            return False
        return self.order is None or other.order is None or torch.equal(self.order, other.order)

    def rows(self, which: slice | Tensor) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[which]
        return dataclasses.replace(self, codes=self.codes[which], scales=self.scales[which], offsets=offsets)

    def channels(self, span: range) -> "Quantized":
        """A copy with the same values there. With an `order`, it still takes all inputs."""
        bits, groups, group_size = 4 if self.is_4_bit else 8, [0], None
        if self.scales.shape[1] > 1:
            group_size = math.gcd(self.group_size, span.start)
            if group_size % (RUN_CHANNELS if self.is_4_bit else RUN_CHANNELS // 2):
                raise ValueError(f"weights in groups of {self.group_size} cannot be cut at channel {span.start}")
            groups = [channel // self.group_size for channel in span[::group_size]]
        codes = unpack_nibbles(self.codes) if self.is_4_bit else self.codes
        offsets = None if self.offsets is None else self.offsets[:, groups]
        part = self.pack(codes[:, span.start : span.stop].clone(), bits, self.scales[:, groups], offsets, group_size)
        order = None if self.order is None else self.order[span.start : span.stop].clone()
        return dataclasses.replace(part, order=order, rounds_inputs=self.rounds_inputs)


def unpack_nibbles(codes: Tensor) -> Tensor:
    """[row, channel], as signed integers."""
    halves = codes.view(torch.int16).unflatten(1, (-1, 8))
    return torch.stack([halves >> shift for shift in (0, 4, 8, 12)], dim=2).bitwise_and_(15).sub_(8).flatten(1)


Matrix = Quantized | Tensor
