"""A CUDA graph can hold a step only if the step reads no tensor's values, and takes none from the host.

Tensors on the meta device have no values, so the first fails there as it would in a capture.
"""

import pytest
import torch
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitserve.models.families import outline_model
from splitserve.runner.forward import Forward
from splitserve.runner.graphs import graph_sizes
from splitserve.runner.kv_pool import KvPool
from splitserve.runner.rows import DeviceRows
from splitserve_kernels.suite import triton_suite
from tiny_families import OWN

META = torch.device("meta")


class NothingFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), operator
        assert not (operator is torch.ops.aten.index.Tensor and tensors[-1].dtype == torch.bool)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", [*OWN, "t5"])
def test_a_step_never_needs_the_host(name, family_folder, monkeypatch):
    launched = []
    monkeypatch.setattr(
        triton.runtime.KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: launched.append(kernel)
    )
    model = outline_model(transformers.AutoConfig.from_pretrained(family_folder(name)), 64, torch.bfloat16, META)
    pool = KvPool(model, 8, 16, torch.bfloat16, META)
    forward = Forward(model, triton_suite(), DeviceRows(8, 64, len(pool.groups), 16, META).columns, pool)
    for size in graph_sizes([1, 8], max_mixed_tokens=32):
        words = torch.empty(size.num_row_words + size.num_entries + 1, dtype=torch.int32, device=META)
        with NothingFromTheHost():
            assert forward(size.entries(words)).shape == (size.num_entries,)
    assert launched
