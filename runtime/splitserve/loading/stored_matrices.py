"""Reads the quantized matrices of safetensors checkpoints: FP8, compressed-tensors, AWQ and GPTQ."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.loading.quantization import StoredFormat
from splitserve_kernels.quantized import FP8, RUN_CHANNELS, Quantized

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both multiply, whatever the second one's name says
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight rows
INTEGERS = (torch.int8, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def is_quantized(stored: Mapping[str, Tensor], name: str) -> bool:
    return any(f"{name}.{kind}" in stored for kind in ("qweight", *SCALE_NAMES))


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """The tensors of the layer `name`. Reading takes them out of `stored`, so that what nothing reads is left over."""

    stored: dict[str, Tensor]
    name: str
    num_rows: int
    num_inputs: int
    format: StoredFormat
    dtype: torch.dtype
    device: torch.device

    def read(self) -> Quantized:
        if self.format.method == "awq":
            return self._awq()
        if self.format.method == "gptq":
            return self._gptq()
        return self._packed() if self._has("weight_packed") else self._bytes()

    def _awq(self) -> Quantized:
        def rows_of(kind: str, length: int) -> Tensor:
            words = self._take(kind, (torch.int32,), (length, math.ceil(self.num_rows / 8)))
            return _unpack(words, 4).view(length, -1, 8)[:, :, AWQ_NIBBLES].flatten(1).T[: self.num_rows]

        scales = self._take("scales", FLOATS, (None, self.num_rows)).T
        return self._assemble(rows_of("qweight", self.num_inputs), 4, scales, rows_of("qzeros", scales.shape[1]))

    def _gptq(self) -> Quantized:
        words = self._take("qweight", (torch.int32,), (None, self.num_rows)).T
        bits, scales = self._bits_in(words), self._take("scales", FLOATS, (None, self.num_rows)).T
        zero_words = self._take("qzeros", (torch.int32,), (scales.shape[1], math.ceil(self.num_rows * bits / 32)))
        zeros = _unpack(zero_words, bits, self.format.zero_shift).T[: self.num_rows]
        return self._assemble(_unpack(words, bits)[:, : self.num_inputs], bits, scales, zeros, "g_idx")

    def _packed(self) -> Quantized:
        words = self._take("weight_packed", (torch.int32,), (self.num_rows, None))
        bits, scales, zeros = self._bits_in(words), self._scales(), None
        if self._has("weight_zero_point"):
            shape = (math.ceil(self.num_rows * bits / 32), scales.shape[1])
            zeros = _unpack(self._take("weight_zero_point", (torch.int32,), shape).T, bits).T[: self.num_rows]
        return self._assemble(_unpack(words, bits)[:, : self.num_inputs], bits, scales, zeros, "weight_g_idx")

    def _bytes(self) -> Quantized:
        codes = self._take("weight", (FP8, torch.int8), (self.num_rows, self.num_inputs))
        scales = self._scales()
        zeros = self._per_row("weight_zero_point", (codes.dtype,)).float() if self._has("weight_zero_point") else None
        matrix = self._assemble(codes, 8, scales, zeros, "weight_g_idx")
        return dataclasses.replace(matrix, rounds_inputs=self.format.rounds_inputs and matrix.offsets is None)

    def _assemble(self, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: str = "") -> Quantized:
        """The values are (code - zero) x scale. `groups` names the tensor that may give each channel's group."""
        if not scales.isfinite().all() or (codes.dtype == FP8 and (codes.view(torch.uint8) & 0x7F == 0x7F).any()):
            raise StartupError(f"{self.name} has weights or scales that are not finite")
        if zeros is not None and zeros.shape != scales.shape:
            raise StartupError(f"{self.name} has {list(zeros.shape)} zero points for {list(scales.shape)} scales")
        if self.dtype == torch.float32 or scales.shape[1] == 1:
            scales = scales.float()
        group_size = self._group_size(scales.shape[1], bits)
        order = self._order(groups, group_size) if self._has(groups) else None
        offsets = -zeros.float() * scales if zeros is not None and zeros.any() else None
        matrix = Quantized.pack(codes if order is None else codes[:, order], bits, scales, offsets, group_size)
        return dataclasses.replace(matrix, order=order)

    def _group_size(self, num_groups: int, bits: int) -> int:
        size = self.format.block[1]
        if not size or math.ceil(self.num_inputs / size) != num_groups:
            size = self.num_inputs // num_groups
            if self.num_inputs % num_groups:
                raise StartupError(
                    f"{self.name} has {num_groups} scales a row, which {self.num_inputs} inputs do not fit"
                )
        unit = RUN_CHANNELS if bits <= 4 else RUN_CHANNELS // 2
        if num_groups > 1 and size % unit:
            raise StartupError(f"{self.name} is quantized in groups of {size}; supported are multiples of {unit}")
        return size

    def _order(self, kind: str, group_size: int) -> Tensor | None:
        groups = self._take(kind, INTEGERS, (self.num_inputs,)).long()
        in_order = torch.arange(self.num_inputs, device=self.device) // group_size
        if torch.equal(groups, in_order):
            return None
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, in_order):
            raise StartupError(f"{self.name}.{kind} does not give each group {group_size} channels")
        return order

    def _scales(self) -> Tensor:
        return self._per_row(next((kind for kind in SCALE_NAMES if self._has(kind)), SCALE_NAMES[0]), FLOATS)

    def _per_row(self, kind: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """[row, group], from values for the whole matrix, for each row or for blocks of rows."""
        values = self._take(kind, dtypes)
        table = values.reshape(-1, 1) if values.dim() < 2 else values
        if table.dim() == 2 and table.numel():
            for height in (1, self.format.block[0], self.num_rows):
                if len(table) == math.ceil(self.num_rows / height):
                    return table[torch.arange(self.num_rows, device=self.device) // height]
        raise StartupError(f"{self.name}.{kind} is {list(values.shape)}, which does not fit {self.num_rows} rows")

    def _bits_in(self, words: Tensor) -> int:
        for bits in (4, 8, 2):
            if words.shape[1] == math.ceil(self.num_inputs * bits / 32):
                return bits
        raise StartupError(
            f"{self.name} has {words.shape[1]} words a row, which is not 2, 4 or 8 bits for {self.num_inputs} inputs"
        )

    def _has(self, kind: str) -> bool:
        return f"{self.name}.{kind}" in self.stored

    def _take(self, kind: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...] | None = None) -> Tensor:
        """In `shape`, None stands for any length but 0."""
        name = f"{self.name}.{kind}"
        if (tensor := self.stored.pop(name, None)) is None:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if tensor.dtype not in dtypes:
            raise StartupError(f"{name} holds {tensor.dtype}; supported are: {', '.join(map(str, dtypes))}")
        if shape is not None:
            lengths = (*tensor.shape, 1, 1)
            expected = [length or max(lengths[axis], 1) for axis, length in enumerate(shape)]
            if list(tensor.shape) != expected:
                raise StartupError(f"{name} is {list(tensor.shape)}, but config.json implies {expected}")
        return tensor.to(self.device, copy=True)


def _unpack(words: Tensor, bits: int, shift: int = 0) -> Tensor:
    """The fields of each row's words from the lowest up, as int8 around their middle value."""
    octets = words.contiguous().view(torch.uint8)
    fields = torch.stack([octets >> first_bit for first_bit in range(0, 8, bits)], dim=2).flatten(1)
    return fields.add_(shift).bitwise_and_(2**bits - 1).sub_(2 ** (bits - 1)).view(torch.int8)
