"""What FlashInfer is asked to do. A stand-in takes its place, since it runs only on a GPU."""

import runpy
import sys
from unittest import mock

import torch

from kernel_cases import Step
from splitserve_kernels.operands import Rotated


def test_prefill_is_planned_anew_only_for_a_layer_with_other_query_heads(monkeypatch):
    library = mock.Mock()
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    step = Step([(0, 9)])
    cache = step.cache(2, 16, torch.float32, [0])
    attend = runpy.run_module("splitserve_kernels.flashinfer_attention")["FlashInferPrefill"](step.group(cache))
    for num_heads in (8, 8, 4, 4):  # a model's layers, and then its draft's
        attend(Rotated(*[cache.new_empty(9, num_heads, 16)] * 3), cache)
    plans = library.BatchPrefillWithPagedKVCacheWrapper.return_value.plan.call_args_list
    assert [each.args[4] for each in plans] == [8, 4]
