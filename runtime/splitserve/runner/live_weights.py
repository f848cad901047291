"""Replaces the weights of a running model. They are checked in host memory, then copied in place, where graphs look."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from msgspec.structs import replace

from splitserve.errors import StartupError
from splitserve.layers.quantized import Matrix, QuantizedLinear, first_rows, quantized_views, tensors_of
from splitserve.layers.weights import derive_weights
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.config import read_config, rope_of
from splitserve.loading.fingerprint import fingerprint, weight_file_digests
from splitserve.loading.quantization import Recipe, StoredFormat
from splitserve.loading.rounding import quantize
from splitserve.loading.source import ModelSource
from splitserve.loading.weights import MAX_LOADING_THREADS, check_match, checkpoint_views, open_safetensors
from splitserve.models.decoder import Decoder
from splitserve.models.families import decoder_shape
from splitserve.options import ModelOptions
from splitserve.protocol.messages import ModelInfo
from splitserve.runner.memory import GIB, device_memory
from splitserve_kernels.quantized import Quantized

MAX_HEADER_BYTES = 2**20
MAX_READ_VALUES = 2**22


class LiveWeights:
    def __init__(
        self,
        model: Decoder,
        checkpoint: Checkpoint,
        options: ModelOptions,
        kv_layout: Sequence[str],
        locate: Callable[[torch.Tensor], torch.Tensor] = lambda weight: weight,
    ) -> None:
        """`locate` gives the place of a weight's values, which is another while they are offloaded or released."""
        self._locate = locate
        self._quantization = checkpoint.config.quantization
        self._places: dict[str, Matrix] = {**checkpoint_views(model), **quantized_views(model)}
        self._views = {name: _as_unquantized(place, checkpoint.config.dtype) for name, place in self._places.items()}
        self._transposed = {
            f"{path}.weight"
            for path, layer in model.named_modules()
            if isinstance(layer, QuantizedLinear) and layer.is_stored_transposed
        }
        self._views |= {name: self._views[name].t() for name in self._transposed}
        embedding = next(name for name, each in model.named_parameters() if each is model.embed_tokens.weight)
        self._aliases = {"lm_head.weight": embedding} if model.shape.tied_head else {}
        self._model = model
        self._checkpoint = checkpoint
        self._identity = checkpoint.identity()  # now, since a trainer may write over these files
        self._options = options
        self._kv_layout = kv_layout

    @property
    def max_upload_bytes(self) -> int:
        names = [*self._views, *self._aliases.values()]
        return MAX_HEADER_BYTES + sum(self._views[name].numel() for name in names) * torch.float32.itemsize

    def stage_from_disk(self, model_path: str) -> Callable[[ModelInfo], ModelInfo]:
        self._check_updatable()
        source = ModelSource.open(model_path, None, self._options.download_dir)
        self._check_config(source)
        files = source.weight_files()
        digests = weight_file_digests(files)
        with open_safetensors(files, own_name=self._model.own_name) as stored:
            check_match(self._views, stored)
            tensors = self._checked_copies({name: stored[name] for name in self._views})
        if weight_file_digests(files) != digests:
            raise StartupError(f"{model_path} changed while it was being read")
        return lambda info: self._install(tensors, replace(info, model_path=model_path), self._identity(digests))

    def stage_upload(self, file: Path) -> Callable[[ModelInfo], ModelInfo]:
        self._check_updatable()
        with open_safetensors([file], called="the upload as a safetensors file") as given:
            # Sorted, so that where a tied pair comes whole, the same one of the two wins everywhere.
            used = [name for name in sorted(given) if self._model.own_name(name) and not name.endswith("inv_freq")]
            named = {self._own_name(part): each for name in used for part, each in _by_expert(name, given[name])}
            if not named:
                raise StartupError("there is no tensor to update")
            check_match({name: self._views[name] for name in named}, named)
            tensors = self._checked_copies(named)
        digests = [f"{name}={_digest(each)}" for name in sorted(tensors) for each in tensors_of(tensors[name])]
        return lambda info: self._install(tensors, info, fingerprint([info.model_fingerprint, *digests]))

    def read(self, name: str, num_rows: int) -> list[Any]:
        own_name = self._own_name(name)
        rows = self._views[own_name][:num_rows]
        if rows.numel() > MAX_READ_VALUES:
            raise StartupError(f"truncate_size: that is {rows.numel()} values, and the limit is {MAX_READ_VALUES}")
        place = self._place_of(own_name)
        if own_name in self._transposed:
            return first_rows(place, len(place)).t()[:num_rows].tolist()
        return first_rows(place, num_rows).tolist()

    def _place_of(self, name: str) -> Matrix:
        if not isinstance(place := self._places[name], Quantized):
            return self._locate(place)
        tensors: dict[str, Any] = {
            field: self._locate(each) for field, each in vars(place).items() if isinstance(each, torch.Tensor)
        }
        return dataclasses.replace(place, **tensors)

    def _check_updatable(self) -> None:
        if isinstance(self._quantization, StoredFormat):
            raise StartupError(
                f"the weights come from a checkpoint in the {self._quantization.method} format, and cannot change "
                "while running; serve the unquantized one with --quantization fp8 or --torchao-config, or restart"
            )

    def _own_name(self, name: str) -> str:
        own_name = self._model.own_name(name) or name
        own_name = self._aliases.get(own_name, own_name)
        if own_name not in self._views:
            raise StartupError(f"the model has no tensor named {name[:200]!r}")
        return own_name

    def _check_config(self, source: ModelSource) -> None:
        options = dataclasses.replace(self._options, context_length=None)
        config = read_config(source, options)
        if isinstance(config.quantization, StoredFormat):
            raise StartupError(f"{source.name} is quantized, and an update must come as unquantized weights")
        configs = self._checkpoint.config.transformers, config.transformers
        old, new = (dataclasses.asdict(decoder_shape(each)) | {"RoPE": rope_of(each)} for each in configs)
        for settings, pooling in ((old, self._checkpoint.config.pooling), (new, config.pooling)):
            settings["pooling"] = pooling and pooling.description
        for name in old:
            if new[name] != old[name]:
                raise StartupError(f"{source.name} is another model: its {name} is {new[name]}, not {old[name]}")

    def _checked_copies(self, stored: Mapping[str, torch.Tensor]) -> dict[str, Matrix]:
        """They are quantized here too, since the device may have no memory to spare for that."""
        num_bytes = sum(self._places[name].nbytes for name in stored)
        if num_bytes > (free_bytes := device_memory(torch.device("cpu")).free_bytes):
            raise StartupError(
                f"checking the new weights takes {num_bytes / GIB:.2f} GiB of host memory, "
                f"and only {free_bytes / GIB:.2f} GiB are free"
            )

        def checked_copy(name: str) -> Matrix:
            tensor = stored[name].to(self._views[name].dtype, copy=True)
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise StartupError(f"{name} has values that are not finite in {tensor.dtype}")
            if isinstance(self._places[name], Quantized) and isinstance(self._quantization, Recipe):
                return quantize(tensor.t().contiguous() if name in self._transposed else tensor, self._quantization)
            return tensor

        with ThreadPoolExecutor(min(MAX_LOADING_THREADS, os.cpu_count() or 1)) as threads:
            return dict(zip(stored, threads.map(checked_copy, stored), strict=True))

    def _install(self, tensors: Mapping[str, Matrix], info: ModelInfo, model_fingerprint: str) -> ModelInfo:
        for name, matrix in tensors.items():
            for place, tensor in zip(tensors_of(self._place_of(name)), tensors_of(matrix), strict=True):
                place.copy_(tensor)
        derive_weights(self._model, self._locate)
        kv_fingerprint = fingerprint([model_fingerprint, *self._kv_layout])
        return replace(info, model_fingerprint=model_fingerprint, kv_fingerprint=kv_fingerprint)


def _by_expert(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """A model in transformers has one parameter for all of a layer's experts, unlike its checkpoint."""
    stacked = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
    if stacked is None or tensor.dim() != 3:
        yield name, tensor
        return
    kinds = stacked[2].split("_")
    for expert in range(len(tensor)):
        for kind, matrix in zip(kinds, tensor[expert].tensor_split(len(kinds)), strict=True):
            yield f"{stacked[1]}.{expert}.{kind}_proj.weight", matrix


def _as_unquantized(place: Matrix, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(place, Quantized):
        return torch.empty(len(place), place.num_inputs, dtype=dtype, device="meta")
    return place


def _digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)
