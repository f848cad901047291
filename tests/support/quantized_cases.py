"""Random quantized matrices of every kind that the kernels tell apart, with the values that they stand for."""

import dataclasses

import torch

from splitserve_kernels.quantized import FP8, Quantized

# Bits, channels in a group, and whether there are offsets.
KINDS = {
    "fp8 by row": ("fp8", None, False),
    "fp8 by block": ("fp8", 128, False),
    "int8 by row": (8, None, False),
    "int8 by 16": (8, 16, True),
    "int4 by 32": (4, 32, False),
    "int4 by 128": (4, 128, True),
    "int4 by row": (4, None, True),
    "int4 by 96, reordered": (4, 96, True),
}


def random_quantized(kind, num_rows, num_inputs, dtype, device):
    bits, group_size, has_offsets = KINDS[kind]
    shape, groups = (num_rows, num_inputs), torch.arange(num_inputs, device=device) // (group_size or num_inputs)
    if bits == "fp8":
        bits, codes = 8, (torch.randn(shape, device=device) ** 3 * 20).clamp(-448, 448).to(FP8)
    else:
        codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, device=device)
    unit = num_inputs**-0.5 / codes.float().std()
    scales = (unit * (0.5 + torch.rand(num_rows, int(groups[-1]) + 1, device=device))).to(
        dtype if group_size else torch.float32
    )
    offsets = (scales * torch.randn_like(scales)) if has_offsets else None
    values = codes.float() * scales[:, groups] + (offsets[:, groups] if has_offsets else 0)
    weight = Quantized.pack(codes, bits, scales, offsets, group_size)
    if "reordered" in kind:
        order = torch.randperm(num_inputs, device=device)
        return dataclasses.replace(weight, order=order), values[:, order.argsort()]
    return weight, values
