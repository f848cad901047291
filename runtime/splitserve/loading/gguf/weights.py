"""Fills a model from a GGUF file, one tensor at a time."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from splitserve.errors import StartupError
from splitserve.layers.quantized import Matrix, QuantizedLinear, tensors_of
from splitserve.layers.weights import Projection, allocate, replace_projections
from splitserve.loading.gguf.blocks import FLOAT_TYPES, unpack
from splitserve.loading.gguf.header import StoredTensor, read_header
from splitserve.loading.gguf.settings import ROPE_FACTORS
from splitserve.loading.quantized_weights import read_shares
from splitserve.loading.weights import checkpoint_views, is_finite
from splitserve.models.decoder import Decoder
from splitserve.progress import tracked
from splitserve_kernels.quantized import Quantized
from splitserve_kernels.quantized_linear_twin import dequantize

WIDENED_ROWS = 4096  # at a time
LAYER_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def load_gguf(model: Decoder, parts: Sequence[Path], dtype: torch.dtype, device: torch.device) -> None:
    """Projections stay quantized. The embedding is widened, and with it a head that is tied to it."""
    header, head_dim = read_header(parts), model.shape.head_dim
    stored = {name: tensor for name, tensor in header.tensors.items() if name != ROPE_FACTORS}
    pairs_neighbours = header.metadata["general.architecture"] == "llama"

    def take(own_name: str, shape: tuple[int, ...]) -> Matrix:
        name = _stored_name(own_name)
        if name not in stored:
            raise StartupError(f"{parts[0]} lacks the tensor {name}")
        if stored[name].shape != shape:
            raise StartupError(f"{name} is {list(stored[name].shape)}, but the file's metadata implies {list(shape)}")
        is_reordered = pairs_neighbours and name.split(".")[-2] in ("attn_q", "attn_k")
        return _read(name, stored.pop(name), head_dim if is_reordered else None, dtype, device)

    def replace(layer: Projection, shapes: dict[str, tuple[int, int]]) -> Projection:
        tensors = (stored.get(_stored_name(f"{name}.weight")) for name in shapes)
        if all(tensor is None or tensor.type.name in FLOAT_TYPES for tensor in tensors):
            return layer
        return QuantizedLinear(layer, read_shares(model, shapes, lambda name, shape: take(f"{name}.weight", shape)))

    replace_projections(model, replace)
    allocate(model, device)
    for name, view in tracked("Loading the weights", checkpoint_views(model).items()):
        matrix = model.share.take(name, take(name, tuple(model.share.outline_of(name, view).shape)))
        if isinstance(matrix, Quantized):
            for first in range(0, len(view), WIDENED_ROWS):
                rows = slice(first, first + WIDENED_ROWS)
                view[rows] = dequantize(matrix.rows(rows), dtype)
        else:
            view.copy_(matrix)
    for name in stored.keys() - {"output.weight"} - _lacked_names(model, stored):  # a model that embeds has no head
        raise StartupError(f"{parts[0]} has a tensor, {name}, for which its metadata leaves no place")


def _lacked_names(model: Decoder, names: Iterable[str]) -> set[str]:
    """Those that only other ranks hold."""
    layers = {stored: own for own, stored in LAYER_NAMES.items()} | {"blk": "layers", "attn_output": "self_attn.o_proj"}
    return {name for name in names if model.share.lacks(".".join(layers.get(word, word) for word in name.split(".")))}


def _stored_name(own_name: str) -> str:
    *_, layer, kind = own_name.split(".")
    block = re.match(r"layers\.(\d+)\.", own_name)
    return (f"blk.{block[1]}." if block else "") + f"{LAYER_NAMES[layer]}.{kind}"


def _read(name: str, tensor: StoredTensor, head_dim: int | None, dtype: torch.dtype, device: torch.device) -> Matrix:
    """With `head_dim`, the file has the rows that rotate together as neighbours, and we want them a half apart."""
    rows = torch.frombuffer(tensor.read(), dtype=torch.uint8).to(device)
    if head_dim is not None:
        rows = rows.view(tensor.shape[0] // head_dim, head_dim // 2, 2, -1).transpose(1, 2).flatten()
    matrix: Matrix
    if tensor.type.name in FLOAT_TYPES:
        matrix = rows.view(FLOAT_TYPES[tensor.type.name]).view(tensor.shape).to(dtype)
    elif len(tensor.shape) == 2:
        scale_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        matrix = unpack(rows.view(tensor.shape[0], -1), tensor.type, scale_dtype)
    else:
        raise StartupError(f"{name} has the type {tensor.type.name}, and only matrices may be quantized")
    if not all(is_finite(each) for each in tensors_of(matrix)):
        raise StartupError(f"{name} has weights or scales that are not finite")
    return matrix
