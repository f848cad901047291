from itertools import pairwise

import torch
from torch import Tensor

from splitserve_kernels.activation_twin import gated_activation
from splitserve_kernels.operands import RANK_BLOCK, AdapterWeights


def add_adapters(outputs: Tensor, inputs: Tensor, weights: AdapterWeights, slots: Tensor, gated: bool) -> Tensor:
    edges = [sum(weights.widths[:part]) for part in range(len(weights.widths) + 1)]
    for slot in slots.unique().tolist():
        if slot < 0 or not (num_blocks := int(weights.num_blocks[slot])):
            continue
        tokens = torch.nonzero(slots == slot)[:, 0]
        values, rank = inputs[tokens].float(), num_blocks * RANK_BLOCK
        for part, (first, end) in enumerate(pairwise(edges)):
            down = weights.down[slot, :num_blocks, part].reshape(rank, -1).float()
            up = weights.up[slot, :num_blocks, :, first:end].reshape(rank, -1).float()
            outputs[tokens, first:end] = (outputs[tokens, first:end] + values @ down.T @ up).to(outputs.dtype)
    return gated_activation(outputs) if gated else outputs
