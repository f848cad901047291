"""The gated activation of an MLP."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs

BLOCK = 1024


@triton.jit
def silu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _gated_activation(
    inputs: tl.tensor, outputs: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    let_next_start(CHAINED)
    num_blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // num_blocks).to(tl.int64)
    channels = tl.program_id(0) % num_blocks * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    wait_for_inputs(CHAINED)
    gate = tl.load(inputs + 2 * token * WIDTH + channels, inside).to(tl.float32)
    up = tl.load(inputs + (2 * token + 1) * WIDTH + channels, inside).to(tl.float32)
    tl.store(outputs + token * WIDTH + channels, silu_gate(gate, up), inside)


def gated_activation(inputs: torch.Tensor) -> torch.Tensor:
    """silu(first half) x second half, of a contiguous [token, 2 x channel]."""
    num_tokens, width = inputs.shape[0], inputs.shape[1] // 2
    outputs = inputs.new_empty(num_tokens, width)
    _gated_activation[(num_tokens * triton.cdiv(width, BLOCK),)](inputs, outputs, width, BLOCK, **chained())
    return outputs
