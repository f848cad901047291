import pytest
import torch

from adapter_cases import random_slots
from kernel_cases import DEVICE
from splitserve_kernels import adapters_twin

LAYERS = {"stacked": ((144, 40, 40), False), "gated": ((72, 72), True), "plain": ((130,), False)}


@pytest.mark.parametrize("limit", [0, 1], ids=["few tokens", "many tokens"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_token_gets_its_own_adapter(layer, limit, dtype):
    from splitserve_kernels.adapters import TILES, add_adapters

    widths, gated = LAYERS[layer]
    weights = random_slots(300, widths, [1, 2, 0, 1, 1, 1, 1, 1, 1, 2], dtype, DEVICE)
    slots = torch.tensor([9, -1, 2, 0, 1, 9, *[3] * 58, *[-1] * 64, 1, 1], dtype=torch.int32, device=DEVICE)
    inputs, outputs = (torch.randn(len(slots), width, device=DEVICE).to(dtype) for width in (300, sum(widths)))
    inputs[slots < 0] = torch.nan  # as padding may be

    expected = adapters_twin.add_adapters(outputs.float().clone(), inputs, weights, slots, gated)
    result = add_adapters(outputs, inputs, weights, slots, gated, list(TILES.values())[limit])

    tolerance = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)
