"""Copies between host and device that the host does not wait for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from splitserve.scheduler.step import StepResult

Integers = npt.NDArray[np.integer]


def staged(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` in memory that `device` can read behind the host's back. torch keeps it until it has been read."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: torch.Tensor) -> torch.Tensor:
    """The result may be read once the step's tokens, which are downloaded after it, have arrived."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


@dataclass(frozen=True, slots=True)
class PendingTokens:
    """The sampled tokens of a step, on their way to the host."""

    token_ids: torch.Tensor
    arrived: torch.cuda.Event | None
    entry_of_item: Integers  # where each item of the plan stands among the entries
    used_graph: bool

    @classmethod
    def download(cls, sampled: torch.Tensor, entry_of_item: Integers, used_graph: bool) -> "PendingTokens":
        if not sampled.is_cuda:
            return cls(sampled.cpu(), None, entry_of_item, used_graph)
        token_ids, arrived = download(sampled), torch.cuda.Event()
        arrived.record()
        return cls(token_ids, arrived, entry_of_item, used_graph)

    def by_entry(self) -> Integers:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.token_ids.numpy()

    def result(self) -> StepResult:
        by_item = self.by_entry()[self.entry_of_item]
        return StepResult(by_item[:, None].tolist(), self.used_graph, nan_entries=np.flatnonzero(by_item < 0).tolist())
