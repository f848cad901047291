"""Puts quantized layers into a model's outline, one at a time, so that the unquantized whole is never held."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.layers.experts import Experts
from splitserve.layers.latent_attention import LatentAttention
from splitserve.layers.quantized import Matrix, QuantizedLinear, first_rows
from splitserve.layers.weights import Projection, TransposedLinear, replace_projections, uninitialised
from splitserve.loading.kv_scales import set_kv_scales
from splitserve.loading.quantization import Recipe, StoredFormat
from splitserve.loading.rounding import quantize
from splitserve.loading.stored_matrices import StoredMatrix, is_quantized
from splitserve.loading.weights import check_match, fill_dummy_tensor, is_finite, open_safetensors
from splitserve.models.decoder import Decoder

# Inputs get their scales as they come, and the scales of KV are read apart.
UNUSED_SUFFIXES = (
    *(".input_scale", ".input_zero_point", ".input_scale_ub", ".activation_scale", ".output_scale", ".weight_shape"),
    *(".k_scale", ".v_scale", ".q_scale", ".kv_scale"),
)


def quantize_while_loading(
    model: Decoder, files: Sequence[Path] | None, recipe: Recipe, dtype: torch.dtype, device: torch.device
) -> Collection[str]:
    """Returns the names of the tensors that it has dealt with. Without `files`, the weights are dummy ones."""
    with open_safetensors(files or (), own_name=model.held_name) as stored:
        names = set(stored)

        def rounded(name: str, shape: tuple[int, int]) -> Matrix:
            if files is None:
                weight = torch.empty(shape, dtype=dtype, device=device)
                fill_dummy_tensor(f"{name}.weight", weight)
            else:
                weight = _take_plain(stored, name, shape, dtype, device)
            if not is_finite(weight):
                raise StartupError(f"{name}.weight has values that are not finite in {dtype}")
            return quantize(weight, recipe)

        def replace(layer: Projection, shapes: dict[str, tuple[int, int]]) -> Projection:
            if layer is model.lm_head:  # rounding costs the most there
                return layer
            if isinstance(layer, TransposedLinear):
                stored.update({key: stored[key].t() for name in shapes if (key := f"{name}.weight") in stored})
            return QuantizedLinear(layer, read_shares(model, shapes, rounded))

        replace_projections(model, replace)
        return names - stored.keys()


def load_quantized(
    model: Decoder, files: Sequence[Path], stored_format: StoredFormat, dtype: torch.dtype, device: torch.device
) -> Collection[str]:
    """Returns the same. Which layers are quantized is told by their tensors."""
    with open_safetensors(files, own_name=model.held_name) as stored:
        names = set(stored)

        def read(name: str, shape: tuple[int, int]) -> Matrix:
            if is_quantized(stored, name):
                return StoredMatrix(stored, name, *shape, stored_format, dtype, device).read()
            return _take_plain(stored, name, shape, dtype, device)

        def replace(layer: Projection, shapes: dict[str, tuple[int, int]]) -> Projection:
            if not any(is_quantized(stored, name) for name in shapes):
                return layer
            for bias in (f"{name}.bias" for name in shapes):
                if layer.bias is None and bias in stored and not stored[bias].any():
                    del stored[bias]  # AutoGPTQ writes one for every layer
            return QuantizedLinear(layer, read_shares(model, shapes, read))

        replace_projections(model, replace)
        for path, layer in model.named_modules():
            if isinstance(layer, Experts):
                layer.matrices()  # to be refused now, and not at the first step
            if isinstance(layer, LatentAttention) and is_quantized(stored, path):
                (matrix,) = read_shares(model, {path: (len(layer.weight), layer.weight.shape[1])}, read)
                with device:
                    layer.weight = uninitialised(*layer.weight.shape, dtype=dtype)
                layer.weight.copy_(first_rows(matrix, len(layer.weight)))  # it is used in two halves
                names.add(f"{path}.weight")
        set_kv_scales(model, stored)
        return names - {name for name in stored if not name.endswith(UNUSED_SUFFIXES)}


def read_shares(
    model: Decoder, shapes: dict[str, tuple[int, int]], read: Callable[[str, tuple[int, int]], Matrix]
) -> list[Matrix]:
    """Each matrix is quantized whole and then cut, so its values do not depend on the number of ranks."""
    share = model.share
    return [
        share.take(f"{name}.weight", read(name, share.whole_shape(f"{name}.weight", shape)))
        for name, shape in shapes.items()
    ]


def _take_plain(
    stored: dict[str, Tensor], layer: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    name = f"{layer}.weight"
    check_match({name: torch.empty(shape, device="meta")}, {name: stored[name]} if name in stored else {})
    return stored.pop(name).to(device, copy=True).to(dtype)
