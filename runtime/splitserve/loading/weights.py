"""Fills a model's weights, from safetensors files or with made-up values."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
import xxhash
from torch import nn

from splitserve.errors import StartupError
from splitserve.layers.weights import Projection, TransposedLinear
from splitserve.models.decoder import Decoder
from splitserve.progress import Stage, stage, tracked

MAX_LOADING_THREADS = 8
PIECE_BYTES = 8 << 20
# Checkpoints may hold these although the model derives them: from the config, or from the embedding that it is tied to.
DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "lm_head.weight")
# Dummy weights repeat with this period. It is a prime above any vocabulary's size, so no two rows are alike.
DUMMY_PERIOD = 262_147


class Piece(NamedTuple):
    """A run of one tensor's values in a file, and their place in the model."""

    path: Path
    start: int
    dtype: torch.dtype
    place: torch.Tensor


def checkpoint_views(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's memory, cut up and named as in a checkpoint (after `Decoder.own_name`)."""
    views: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, Projection) and module.parts:
            parent = path.rpartition(".")[0]
            pieces = parameter.split(list(module.parts.values()))
            views |= {f"{parent}.{part}.{kind}": piece for part, piece in zip(module.parts, pieces, strict=True)}
        else:
            views[name] = parameter.t() if isinstance(module, TransposedLinear) else parameter
    return views


def load_safetensors(model: Decoder, files: Sequence[Path], dealt_with: Collection[str] = ()) -> None:
    """Several threads read pieces of tensors, each through a small buffer of its own, to their places on the device."""
    views = {name: view for name, view in checkpoint_views(model).items() if name not in dealt_with}
    with open_safetensors(files, own_name=model.held_name) as stored:
        check_fit(model, views, {name: tensor for name, tensor in stored.items() if name not in dealt_with})
        dtypes = {name: tensor.dtype for name, tensor in stored.items()}
        share = model.share.as_stored()
        if cut_names := [name for name in views if name in share.cuts]:
            for name in tracked("Loading the divided weights", cut_names):
                share.fill(name, views.pop(name), stored[name])  # the file is mapped, so no more than that is read
    pieces = [
        piece
        for stored_name, (path, start) in _tensor_starts(files).items()
        if (name := model.own_name(stored_name) or "") in views
        for piece in _cut(Piece(path, start, dtypes[name], views[name]))
    ]
    if (device := pieces[0].place.device).type == "cuda":
        torch.cuda.synchronize(device)  # the weights may have been given memory that an earlier kernel still uses
    num_threads = min(MAX_LOADING_THREADS, os.cpu_count() or 1, len(pieces))
    num_bytes = sum(piece.place.numel() * piece.dtype.itemsize for piece in pieces)
    with stage("Loading the weights", num_bytes, in_bytes=True) as loading, ThreadPoolExecutor(num_threads) as threads:
        list(threads.map(lambda first: _read_pieces(pieces[first::num_threads], loading), range(num_threads)))


def _cut(whole: Piece) -> Iterator[Piece]:
    start, view = whole.start, whole.place.view(-1) if whole.place.is_contiguous() else whole.place
    for place in view.split(PIECE_BYTES // (view[0].numel() * whole.dtype.itemsize)):
        yield whole._replace(start=start, place=place)
        start += place.numel() * whole.dtype.itemsize


def _tensor_starts(files: Sequence[Path]) -> dict[str, tuple[Path, int]]:
    """In the order of the bytes. The files must have passed `open_safetensors`, whose library tells no offsets."""
    starts: dict[str, tuple[Path, int]] = {}
    for path in files:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for offset, name in sorted((entry["data_offsets"][0], name) for name, entry in header.items()):
                starts[name] = (path, file.tell() + offset)
    return starts


def _read_pieces(pieces: Sequence[Piece], loading: Stage) -> None:
    """Reading into pinned memory spares the page faults of a mapped file, and the driver's own staging."""
    device = pieces[0].place.device
    is_cuda = device.type == "cuda"
    # On one stream, the threads' copies would take turns.
    with torch.cuda.stream(torch.cuda.Stream(device)) if is_cuda else contextlib.nullcontext():
        buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=is_cuda)
        for path, start, dtype, place in pieces:
            stored = buffer[: place.numel() * dtype.itemsize]
            try:
                with path.open("rb") as file:
                    file.seek(start)
                    num_bytes = file.readinto(stored.numpy().data)
            except OSError as error:
                raise StartupError(f"cannot read {path}: {error.strerror}") from None
            if num_bytes < len(stored):
                raise StartupError(f"{path} was cut short while it was being read")
            place.copy_(stored.view(dtype).view(place.shape))
            loading.advance(num_bytes)


@contextlib.contextmanager
def open_safetensors(
    files: Sequence[Path], called: str | None = None, own_name: Callable[[str], str | None] = str
) -> Iterator[dict[str, torch.Tensor]]:
    with contextlib.ExitStack() as open_files:
        stored: dict[str, torch.Tensor] = {}
        for path in files:
            try:
                file = open_files.enter_context(safetensors.safe_open(path, framework="pt"))
                stored |= {own: file.get_tensor(name) for name in file.offset_keys() if (own := own_name(name))}
            except (safetensors.SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {called or path}: {error}") from None
        yield stored


def check_fit(model: Decoder, views: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> None:
    """`check_match`, where the views may be of a rank's share."""
    share = model.share.as_stored()
    check_match({name: share.outline_of(name, view) for name, view in views.items()}, stored)


def check_match(views: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> None:
    for name, view in views.items():
        if name not in stored:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if stored[name].shape != view.shape:
            raise StartupError(f"{name} is {list(stored[name].shape)}, but config.json implies {list(view.shape)}")
        if not stored[name].is_floating_point() or stored[name].itemsize < 2:
            raise StartupError(f"{name} holds {stored[name].dtype}, and not floats of 16 bits or more")
    for name in stored:
        if name not in views and not name.endswith(DERIVED_SUFFIXES):
            raise StartupError(f"the checkpoint has a tensor, {name}, for which config.json leaves no place")


def is_finite(tensor: torch.Tensor) -> bool:
    """By its two extremes, since `isfinite` would make a mask as large as the tensor."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def fill_dummy(model: Decoder) -> None:
    for name, view in tracked("Making up weights", checkpoint_views(model).items()):
        held = view if view.is_contiguous() else view.t()
        if cut := model.share.cuts.get(name):
            fill_dummy_tensor(name, whole := held.new_empty(cut.whole))
            cut.fill(held, whole)
        else:
            fill_dummy_tensor(name, held)


def fill_dummy_tensor(name: str, view: torch.Tensor) -> None:
    """Values depend on a tensor's name alone, not on the device, and are scaled so that activations stay near 1."""
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    noise = torch.rand(min(view.numel(), DUMMY_PERIOD), generator=generator) * 2 - 1
    period = 1 + 0.1 * noise if name.endswith("norm.weight") else noise * (3 / view.shape[-1]) ** 0.5
    period, flat = period.to(view.device, view.dtype), view.view(-1)
    num_whole = len(flat) // len(period) * len(period)
    flat[:num_whole].view(-1, len(period)).copy_(period)
    flat[num_whole:].copy_(period[: len(flat) - num_whole])
