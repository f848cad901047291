"""Pages between a real pool and host memory."""

import pytest
import torch

from splitserve.errors import StartupError
from splitserve.runner import host_pages
from splitserve.runner.host_pages import TorchHostPages


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pages_lie_on_the_host_with_their_layers_together_and_return_to_other_pages(device, monkeypatch):
    monkeypatch.setattr(host_pages, "BATCH_BYTES", 3 * 3 * 40 * 8)
    pools = [torch.randint(2**60, (num_layers, 16, 40)).to(device) for num_layers in (3, 2)]
    before, host = [pool.cpu().clone() for pool in pools], TorchHostPages(pools, 12)
    sources, targets, slots = [[9, 2, 3, 7, 0], [1, 2, 3, 4, 5]], [[4, 15, 1, 5, 6], [14, 13, 0, 9, 8]], [4, 5, 6, 7, 1]
    host.save(sources, slots)
    assert host.view(4, 2) == [
        old[:, ids[:2]].transpose(0, 1).numpy().tobytes() for old, ids in zip(before, sources, strict=True)
    ]
    host.load(targets, slots)
    for pool, old, source, target in zip(pools, before, sources, targets, strict=True):
        old[:, target] = old[:, source]
        assert torch.equal(pool.cpu(), old)


def test_a_tier_that_does_not_fit_is_refused():
    with pytest.raises(StartupError, match="lower --hicache-ratio"):
        TorchHostPages([torch.zeros(1, 1, 1024)], 2**40)
