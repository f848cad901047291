import pytest
import torch

from adapter_cases import random_slots
from kernel_cases import DEVICE
from splitserve_kernels import adapters_twin

LAYERS = {
    "stacked": ((144, 40, 40), False),
    "pair": ((72, 72), False),
    "gated": ((72, 72), True),
    "plain": ((130,), False),
}


@pytest.mark.parametrize("size", [0, -1], ids=["few tokens", "many tokens"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_token_gets_its_own_adapter(layer, size, dtype):
    from splitserve_kernels.adapters import TILES, add_adapters

    (widths, gated), tiles = LAYERS[layer], list(TILES.values())[size]
    if DEVICE == "cpu":  # the interpreter takes long over each program
        tiles = tiles._replace(shrink_tokens=128, num_splits=2, block_slots=min(tiles.block_slots, 2))
    weights = random_slots(300, widths, [1, 2, 0, 1] if DEVICE == "cpu" else [1, 2, 0, *[1] * 7], dtype, DEVICE)
    last = len(weights.num_blocks) - 1
    slots = torch.tensor([last, -1, 2, 0, 1, *[3] * 59, *[-1] * 64, 1, 1], dtype=torch.int32, device=DEVICE)
    inputs, outputs = (torch.randn(len(slots), width, device=DEVICE).to(dtype) for width in (300, sum(widths)))
    inputs[slots < 0] = torch.nan  # as padding may be

    expected = adapters_twin.add_adapters(outputs.float().clone(), inputs, weights, slots, gated)
    result = add_adapters(outputs, inputs, weights, slots, gated, tiles)

    tolerance = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)


def test_slots_of_one_block_of_ranks_lie_as_far_apart_as_larger_ones():
    from splitserve_kernels.adapters import add_adapters

    weights = random_slots(40, (24,), [1, 1, 1], torch.float16, DEVICE)
    slots = torch.tensor([2, 0, -1, 1], dtype=torch.int32, device=DEVICE)
    inputs, outputs = (torch.randn(len(slots), width, device=DEVICE).half() for width in (40, 24))
    expected = adapters_twin.add_adapters(outputs.float(), inputs, weights, slots, False)
    torch.testing.assert_close(
        add_adapters(outputs, inputs, weights, slots, False).float(), expected, atol=0.01, rtol=0.01
    )
