"""Copies between host and device that the host does not wait for."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from splitserve.scheduler.step import StepResult

Integers = npt.NDArray[np.integer]


def staged(array: Integers, device: torch.device) -> torch.Tensor:
    """`array` in memory that `device` can read behind the host's back. torch keeps it until it has been read."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: Integers, device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=device.type == "cuda")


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
        token_ids, arrived = sampled.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()
        return cls(token_ids, arrived, entry_of_item, used_graph)

    def result(self) -> StepResult:
        if self.arrived is not None:
            self.arrived.synchronize()
        return StepResult(self.token_ids.numpy()[self.entry_of_item, None].tolist(), self.used_graph)
