"""Replaces the weights of a running model. They are checked in host memory, then copied in place, where graphs look."""

import dataclasses
import functools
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
from splitserve.layers.cuts import INPUTS
from splitserve.layers.quantized import Matrix, QuantizedLinear, first_rows, quantized_views, tensors_of
from splitserve.layers.weights import derive_weights
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.config import read_config, rope_of
from splitserve.loading.fingerprint import fingerprint, weight_file_digests
from splitserve.loading.quantization import Recipe, StoredFormat
from splitserve.loading.rounding import quantize
from splitserve.loading.source import ModelSource
from splitserve.loading.weights import MAX_LOADING_THREADS, check_match, checkpoint_views, is_finite, open_safetensors
from splitserve.models.decoder import Decoder
from splitserve.models.families import decoder_shape
from splitserve.options import ModelOptions
from splitserve.protocol.info import ModelInfo
from splitserve.runner.memory import GIB, device_memory
from splitserve_kernels.quantized import Quantized

MAX_HEADER_BYTES = 2**20
MAX_READ_VALUES = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class StagedWeights:
    content: str  # a digest of what was read
    install: Callable[[ModelInfo], ModelInfo]

    def __call__(self, info: ModelInfo) -> ModelInfo:
        return self.install(info)


class LiveWeights:
    """It takes and checks the whole model's tensors, and keeps this rank's share of them."""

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
        self._transposed = {
            f"{path}.weight"
            for path, layer in model.named_modules()
            if isinstance(layer, QuantizedLinear) and layer.is_stored_transposed
        }
        self._model = model
        self._checkpoint = checkpoint
        self._identity = checkpoint.identity()  # now, since a trainer may write over these files
        self._options = options
        self._kv_layout = kv_layout

    @functools.cached_property
    def _outline(self) -> Decoder:
        return self._checkpoint.outline()

    @functools.cached_property
    def _views(self) -> dict[str, torch.Tensor]:
        """Of the whole model, unquantized and without values."""
        return checkpoint_views(self._outline)

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        model = self._outline
        embedding = next(name for name, each in model.named_parameters() if each is model.embed_tokens.weight)
        return {"lm_head.weight": embedding} if model.shape.tied_head else {}

    @property
    def max_upload_bytes(self) -> int:
        names = [*self._views, *self._aliases.values()]
        return MAX_HEADER_BYTES + sum(self._views[name].numel() for name in names) * torch.float32.itemsize

    def stage_from_disk(self, model_path: str) -> StagedWeights:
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
        identity = self._identity(digests)
        return StagedWeights(
            identity, lambda info: self._install(tensors, replace(info, model_path=model_path), identity)
        )

    def stage_upload(self, file: Path) -> StagedWeights:
        self._check_updatable()
        with open_safetensors([file], called="the upload as a safetensors file") as given:
            # Sorted, so that where a tied pair comes whole, the same one of the two wins everywhere.
            used = [name for name in sorted(given) if self._model.own_name(name) and not name.endswith("inv_freq")]
            named = {self._own_name(part): each for name in used for part, each in _by_expert(name, given[name])}
            if not named:
                raise StartupError("there is no tensor to update")
            check_match({name: self._views[name] for name in named}, named)
            tensors = self._checked_copies(named)
            content = fingerprint(
                f"{name}={_digest(named[name].to(self._views[name].dtype))}" for name in sorted(named)
            )
        return StagedWeights(
            content, lambda info: self._install(tensors, info, fingerprint([info.model_fingerprint, content]))
        )

    def read(self, name: str, num_rows: int) -> list[Any]:
        return self.read_held(name, num_rows).tolist()

    def read_held(self, name: str, num_rows: int) -> torch.Tensor:
        """In float32, with NaN for the values that only other ranks hold."""
        own_name = self._own_name(name)
        rows = self._views[own_name][:num_rows]
        if rows.numel() > MAX_READ_VALUES:
            raise StartupError(f"truncate_size: that is {rows.numel()} values, and the limit is {MAX_READ_VALUES}")
        values = torch.full(rows.shape, torch.nan)
        if own_name not in self._places:
            return values
        place, cut = self._place_of(own_name), self._model.share.as_stored().cuts.get(own_name)
        held = (
            first_rows(place, len(place)).t()[:num_rows]
            if own_name in self._transposed
            else first_rows(place, num_rows)
        )
        if cut is None:
            return values.copy_(held)
        indices = cut.indices
        if isinstance(place, Quantized) and place.order is not None and cut.axis == INPUTS:
            indices = place.order.cpu().sort().values
        indices = indices[indices < values.shape[cut.axis]]
        return values.index_copy_(cut.axis, indices, held.narrow(cut.axis, 0, len(indices)))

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
        share, names = self._model.share, [name for name in stored if name in self._places]
        stored_share, num_bytes = share.as_stored(), sum(self._places[name].nbytes for name in names)
        if num_bytes > (free_bytes := device_memory(torch.device("cpu")).free_bytes):
            raise StartupError(
                f"checking the new weights takes {num_bytes / GIB:.2f} GiB of host memory, "
                f"and only {free_bytes / GIB:.2f} GiB are free"
            )

        def checked_copy(name: str) -> Matrix:
            recipe = self._quantization if isinstance(self._places[name], Quantized) else None
            tensor = stored[name] if recipe else stored_share.take(name, stored[name])
            tensor = tensor.to(self._views[name].dtype, copy=True)
            if not is_finite(tensor):
                raise StartupError(f"{name} has values that are not finite in {tensor.dtype}")
            if isinstance(recipe, Recipe):
                return share.take(
                    name, quantize(tensor.t().contiguous() if name in self._transposed else tensor, recipe)
                )
            return tensor

        with ThreadPoolExecutor(min(MAX_LOADING_THREADS, os.cpu_count() or 1)) as threads:
            return dict(zip(names, threads.map(checked_copy, names), strict=True))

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


def _digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.contiguous().view(torch.uint8).numpy().data)
