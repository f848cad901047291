"""Fills a model's weights, from safetensors files or with made-up values."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors
import torch
import xxhash
from torch import nn

from splitserve.errors import StartupError
from splitserve.layers.weights import StackedLinear

MAX_LOADING_THREADS = 8
# Checkpoints may hold these although the model derives them: from the config, or from the embedding that it is tied to.
DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "lm_head.weight")
# Dummy weights repeat with this period. It is a prime above any vocabulary's size, so no two rows are alike.
DUMMY_PERIOD = 262_147


def checkpoint_views(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's memory, cut up and named as in a checkpoint (less the `model.` prefix)."""
    views: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, StackedLinear):
            parent = path.rpartition(".")[0]
            pieces = parameter.split(list(module.parts.values()))
            views |= {f"{parent}.{part}.{kind}": piece for part, piece in zip(module.parts, pieces, strict=True)}
        else:
            views[name] = parameter
    return views


def load_safetensors(model: nn.Module, files: Sequence[Path]) -> None:
    """Copies each tensor from its mapped file straight to its place on the device, several at a time."""
    views = checkpoint_views(model)
    with open_safetensors(files) as stored:
        check_match(views, stored)
        with ThreadPoolExecutor(min(MAX_LOADING_THREADS, os.cpu_count() or 1)) as threads:
            list(threads.map(_copy, views.values(), (stored[name] for name in views)))


@contextlib.contextmanager
def open_safetensors(files: Sequence[Path], called: str | None = None) -> Iterator[dict[str, torch.Tensor]]:
    with contextlib.ExitStack() as open_files:
        stored: dict[str, torch.Tensor] = {}
        for path in files:
            try:
                file = open_files.enter_context(safetensors.safe_open(path, framework="pt"))
                stored |= {name.removeprefix("model."): file.get_tensor(name) for name in file.offset_keys()}
            except (safetensors.SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {called or path}: {error}") from None
        yield stored


def check_match(views: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> None:
    for name, view in views.items():
        if name not in stored:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if stored[name].shape != view.shape:
            raise StartupError(f"{name} is {list(stored[name].shape)}, but config.json implies {list(view.shape)}")
    for name in stored:
        if name not in views and not name.endswith(DERIVED_SUFFIXES):
            raise StartupError(f"the checkpoint has a tensor, {name}, for which config.json leaves no place")


def _copy(view: torch.Tensor, stored: torch.Tensor) -> None:
    # On one stream, the threads' copies would take turns.
    with torch.cuda.stream(torch.cuda.Stream(view.device)) if view.is_cuda else contextlib.nullcontext():
        view.copy_(stored)


def fill_dummy(model: nn.Module) -> None:
    """Values depend on a tensor's name alone, not on the device, and are scaled so that activations stay near 1."""
    for name, view in checkpoint_views(model).items():
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        noise = torch.rand(min(view.numel(), DUMMY_PERIOD), generator=generator) * 2 - 1
        period = 1 + 0.1 * noise if name.endswith("norm.weight") else noise * (3 / view.shape[-1]) ** 0.5
        period, flat = period.to(view.device, view.dtype), view.view(-1)
        num_whole = len(flat) // len(period) * len(period)
        flat[:num_whole].view(-1, len(period)).copy_(period)
        flat[num_whole:].copy_(period[: len(flat) - num_whole])
