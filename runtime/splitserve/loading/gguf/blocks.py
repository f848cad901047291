"""Takes llama.cpp's blocks apart into codes, scales and offsets. No code is rounded anew."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.loading.gguf.header import BlockType
from splitserve_kernels.quantized import Quantized

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Groups(NamedTuple):
    """Each tensor has a row for each block. A value is field x scale + minimum."""

    bits: int
    fields: Tensor
    scales: Tensor
    minima: Tensor | None = None  # without them, the middle field stands for 0


def unpack(rows: Tensor, block_type: BlockType, scale_dtype: torch.dtype) -> Quantized:
    """`rows` is [row, byte]."""
    bits, fields, scales, minima = UNPACKERS[block_type.name](rows.reshape(-1, block_type.num_bytes))
    middle = 2 ** (bits - 1)
    codes, group_size = (fields - middle).view(torch.int8), fields.shape[1] // scales.shape[1]
    offsets = None if minima is None else (minima + middle * scales).view(len(rows), -1)
    return Quantized.pack(
        codes.view(len(rows), -1), bits, scales.view(len(rows), -1).to(scale_dtype), offsets, group_size
    )


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16).float()


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many values in its lowest bits, the next so many above those, and so on."""
    runs = octets.reshape(len(octets), -1, run)
    return torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2).bitwise_and_(2**bits - 1).flatten(1)


def _five_bits(octets: Tensor) -> Tensor:
    return _fields(octets[:, 4:], 4, 16) | _fields(octets[:, :4], 1, 1) << 4


def _scales_and_minima(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight of each, in six bits, as multiples of the block's two halves."""
    first, second, shared = blocks[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], dim=1)
    minima = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], dim=1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q5_k(blocks: Tensor) -> Groups:
    fields = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return Groups(5, fields, *_scales_and_minima(blocks))


def _q6_k(blocks: Tensor) -> Groups:
    fields = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Groups(6, fields, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


UNPACKERS: dict[str, Callable[[Tensor], Groups]] = {
    "Q4_0": lambda blocks: Groups(4, _fields(blocks[:, 2:], 4, 16), _half(blocks, 0)),
    "Q4_1": lambda blocks: Groups(4, _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)),
    "Q5_0": lambda blocks: Groups(5, _five_bits(blocks[:, 2:]), _half(blocks, 0)),
    "Q5_1": lambda blocks: Groups(5, _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)),
    "Q8_0": lambda blocks: Groups(8, blocks[:, 2:] ^ 128, _half(blocks, 0)),
    "Q4_K": lambda blocks: Groups(4, _fields(blocks[:, 16:], 4, 32), *_scales_and_minima(blocks)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
