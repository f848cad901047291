"""Moves the tensors of a finished model to other memory. Each stays the same object, so no layer has to know."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage, nn

ALIGNMENT = 512  # as torch's own allocator gives, since a kernel compiles anew for a pointer of another alignment


def tensors_in(root: object, without: Iterable[object] = ()) -> list[Tensor]:
    """All that modules, dataclasses and containers lead to: quantized weights and tables too, unlike `parameters`."""
    seen, pending, found = set(map(id, without)), [root], []
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found += [item] if item.numel() and not item.is_meta else []
        elif isinstance(item, nn.Module):
            pending += vars(item).values()
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            pending += [getattr(item, field.name) for field in dataclasses.fields(item)]
    return found


class Parcel:
    """Tensors that move together into one buffer of bytes. Those that share memory go on sharing it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = sorted(tensors, key=lambda tensor: tensor._base is None)  # a base moves once no view holds it
        self.nbytes = 0
        self._starts: dict[UntypedStorage, int] = {}
        for storage in _by_storage(tensors):
            self._starts[storage] = self.nbytes
            self.nbytes += -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT

    def move(self, values_to: Tensor, seen_at: UntypedStorage) -> None:
        """Copies the values to one place, and has the tensors look for them at another, or the same."""
        for storage, start in self._starts.items():
            values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            values_to[start : start + len(values)].copy_(values)
        for tensor in self.tensors:
            moved = view_like(tensor, seen_at, self._starts[tensor.untyped_storage()])
            if isinstance(tensor, nn.Parameter):
                moved = nn.Parameter(moved, requires_grad=False)
            torch.utils.swap_tensors(tensor, moved)
        self._starts.clear()  # which frees the old memory


def parcels_of(tensors: Sequence[Tensor], max_bytes: int) -> Iterator[Parcel]:
    """One at a time, so that a move needs no room for a second copy of them all."""
    groups = [(group, storage.nbytes()) for storage, group in _by_storage(tensors).items()]
    members: list[Tensor] = []
    num_bytes = 0
    for group, group_bytes in groups:
        if members and num_bytes + group_bytes > max_bytes:
            yield Parcel(members)
            members, num_bytes = [], 0
        members += group
        num_bytes += group_bytes
    if members:
        yield Parcel(members)


def view_like(tensor: Tensor, storage: UntypedStorage, shift_bytes: int = 0) -> Tensor:
    """What lies in `storage` where `tensor` lies in its own."""
    offset = tensor.storage_offset() + shift_bytes // tensor.itemsize
    return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(
        storage, offset, tensor.shape, tensor.stride()
    )


def _by_storage(tensors: Sequence[Tensor]) -> dict[UntypedStorage, list[Tensor]]:
    groups: dict[UntypedStorage, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage(), []).append(tensor)
    return groups
