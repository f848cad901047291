"""Keeps some layers' weights in host memory. They take turns in two *bays* on the device.

While a layer runs in one bay, the next is copied into the other. A layer always has the same bay, and a step begins
with both empty, so a CUDA graph holds the copies like any of its kernels.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage, nn

from splitserve.errors import StartupError
from splitserve.models.decoder import Decoder
from splitserve.runner.memory import GIB
from splitserve.runner.regions import host_bytes_for
from splitserve.runner.relocation import Parcel, tensors_in

logger = logging.getLogger(__name__)

NUM_BAYS = 2


class Offload:
    def __init__(
        self, model: Decoder, wanted_bytes: int, device: torch.device, allocate: Callable[[int], Tensor]
    ) -> None:
        """Takes `wanted_bytes` off the device, or as many as it can. `allocate` gives the device's memory."""
        layers = list(model.layers)
        parcels = _own_weights(model, layers)
        sizes = [parcel.nbytes for parcel in parcels]
        chosen = choose_layers(sizes, wanted_bytes)
        self.saved_bytes = _saved_bytes(sizes, chosen)
        if self.saved_bytes <= 0:
            raise StartupError(f"--cpu-offload-gb: a model of {len(layers)} layers has none to spare")
        self.tensors = [tensor for index in chosen for tensor in parcels[index].tensors]
        self.homes: dict[UntypedStorage, Tensor] = {}  # by the storage that a layer's tensors have
        self._bays = [allocate(max(sizes[index] for index in chosen)) for _ in range(NUM_BAYS)]
        self._copier = StreamCopier(device) if device.type == "cuda" else Copier()
        self._turns: list[Tensor] = []  # the homes, in the order of a step
        layers[0].register_forward_pre_hook(partial(self._fetch, range(NUM_BAYS)))
        for turn, index in enumerate(chosen):
            # Each layer gets a storage of its own over the bay, by which any view of its weights finds their home.
            storage = self._bays[turn % NUM_BAYS].untyped_storage()[: sizes[index]]
            self.homes[storage] = host_bytes_for(device, sizes[index])
            self._turns.append(self.homes[storage])
            parcels[index].move(self.homes[storage], storage)
            layers[index].register_forward_pre_hook(partial(self._wait, turn))
            if turn + NUM_BAYS < len(chosen):
                layers[index].register_forward_hook(partial(self._fetch, [turn + NUM_BAYS]))
        logger.log(
            logging.INFO if self.saved_bytes >= wanted_bytes else logging.WARNING,
            "%d of %d layers stay in host memory, which takes %.2f GiB off the device",
            len(chosen),
            len(layers),
            self.saved_bytes / GIB,
        )

    def _fetch(self, turns: Sequence[int], *_: object) -> None:
        for turn in turns:
            home = self._turns[turn]
            self._copier.begin(turn, self._bays[turn % NUM_BAYS][: len(home)], home)

    def _wait(self, turn: int, *_: object) -> None:
        self._copier.wait(turn)


class Copier:
    """For a device that has no streams."""

    def begin(self, turn: int, bay: Tensor, home: Tensor) -> None:
        """The copy comes after all that the step has done so far."""
        bay.copy_(home)

    def wait(self, turn: int) -> None:
        """All that the step does from here on comes after the copy."""


class StreamCopier(Copier):
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._arrivals: dict[int, torch.cuda.Event] = {}
        self._num_waits = torch.zeros(1, dtype=torch.int64, device=device)

    def begin(self, turn: int, bay: Tensor, home: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            bay.copy_(home, non_blocking=True)
        self._arrivals[turn] = self._stream.record_event()

    def wait(self, turn: int) -> None:
        torch.cuda.current_stream().wait_event(self._arrivals.pop(turn))
        # A chained kernel reads its weights before it waits, so one that is not chained has to do the waiting.
        self._num_waits.add_(1)


def choose_layers(sizes: Sequence[int], wanted_bytes: int) -> list[int]:
    """As few as will do, spread evenly, so that the layers between them run during the copies."""
    chosen: list[int] = []
    held = [index for index, size in enumerate(sizes) if size]  # the others are in other stages
    for count in range(1, len(held) + 1):
        chosen = [held[(turn + 1) * len(held) // count - 1] for turn in range(count)]
        if _saved_bytes(sizes, chosen) >= max(wanted_bytes, 1):
            break
    return chosen


def _saved_bytes(sizes: Sequence[int], chosen: Sequence[int]) -> int:
    return sum(sizes[index] for index in chosen) - NUM_BAYS * max(sizes[index] for index in chosen)


def _own_weights(model: Decoder, layers: Sequence[nn.Module]) -> list[Parcel]:
    """Of each layer. What it shares, such as the table of positions, stays on the device."""
    held = [tensors_in(layer) for layer in layers]
    num_holders = Counter(
        storage
        for tensors in (*held, tensors_in([model, model.parts_used_apart()], without=layers))
        for storage in {tensor.untyped_storage() for tensor in tensors}
    )
    return [Parcel([each for each in tensors if num_holders[each.untyped_storage()] == 1]) for tensors in held]
