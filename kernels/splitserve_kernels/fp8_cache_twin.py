import torch


def to_cache(heads: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    if dtype.itemsize > 1:
        return heads
    largest = torch.finfo(dtype).max
    return (heads.float() / scale).clamp_(-largest, largest).to(dtype)


def from_cache(stored: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    return stored if stored.itemsize > 1 else stored.float().mul_(scale).to(dtype)


def indexable(stored: torch.Tensor) -> torch.Tensor:
    """torch has few operations on FP8."""
    return stored if stored.itemsize > 1 else stored.view(torch.uint8)
