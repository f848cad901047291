"""Random operands for the adapters' kernels."""

import torch

from splitserve.layers.adapters import AdapterLayout
from splitserve.layers.weights import StackedLinear


def random_slots(num_inputs, widths, num_blocks, dtype, device="cpu"):
    """`num_blocks` is each slot's. What lies beyond them is NaN, which no kernel may read."""
    parts = {f"part_{index}": width for index, width in enumerate(widths)}
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"layer": StackedLinear(num_inputs, parts, False, dtype)})
    layout = AdapterLayout(model, parts)
    values = torch.randn(len(num_blocks), max(num_blocks), layout.block_size, device=device) * num_inputs**-0.35
    for slot, count in enumerate(num_blocks):
        values[slot, count:] = torch.nan
    counts = torch.tensor([num_blocks], dtype=torch.int32, device=device)
    return layout.views(values.to(dtype), counts)[model["layer"]]
