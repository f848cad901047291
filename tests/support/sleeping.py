"""What a trainer does to a runner in this process."""

import gc
from types import FunctionType, ModuleType

import torch
from safetensors.torch import save_file

from fake_runner import fake_model
from splitserve.runner.offload import Offload

BOTH = ("kv_cache", "weights")


def update_while_released(saver, weights, trained, folder):
    """`trained` is a model of transformers', whose names need not be those of its checkpoint."""
    save_file({name: each.detach().clone() for name, each in trained.named_parameters()}, folder / "upload")
    saver.release(BOTH)
    weights.stage_upload(folder / "upload")(fake_model())
    saver.resume(BOTH)


def shapes_left_behind(model, saver):
    """Of the tensors that a release would not free, and that offloading would leave on the host."""
    saver.release(["weights"])
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in saver.copies]
    saver.resume(["weights"])
    seen, pending, left = set(), [model], []
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            left += [] if any(item.data_ptr() in span for span in spans) else [item.shape]
        elif id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType | Offload):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return left
