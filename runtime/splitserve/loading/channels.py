"""The channel file of double sparsity: for each layer and head, its channels from the heaviest to the lightest."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from splitserve.errors import StartupError
from splitserve.models.decoder import DecoderShape

VERSION = 1  # SGLang's files have none, and are otherwise alike
MAX_FILE_BYTES = 256 * 2**20
KEY = re.compile(r"model\.layers\.(\d{1,9})\.self_attn\.\w+_proj")


def _key(layer: int, channel_type: str) -> str:
    return f"model.layers.{layer}.self_attn.{channel_type}_proj"


def format_channel_file(layers: Sequence[Mapping[str, torch.Tensor]]) -> str:
    """From each layer's rankings by type, [KV head, place] each."""
    rankings = {_key(index, name): each.tolist() for index, layer in enumerate(layers) for name, each in layer.items()}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {"version": VERSION, **rankings}.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


@dataclass(frozen=True)
class ChannelFile:
    path: str
    content: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> "ChannelFile":
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"it has more than {MAX_FILE_BYTES} bytes")
            content = json.loads(data)
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(f"cannot read the channel file {path} as JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"the channel file {path} is not a JSON object")
        if (version := content.get("version", VERSION)) != VERSION:
            raise StartupError(f"the channel file {path} has the version {version!r}, and not the number {VERSION}")
        return cls(path, content)

    def rankings(self, shape: DecoderShape, channel_type: str) -> list[torch.Tensor]:
        """Per layer, [KV head, place]. Raises `StartupError` unless the file fits the model."""
        num_layers = max((int(match[1]) + 1 for match in map(KEY.fullmatch, self.content) if match), default=0)
        if num_layers and num_layers != shape.num_layers:
            raise self._misfit(f"it has {num_layers} layers, and the model {shape.num_layers}")
        return [self._ranking(_key(layer, channel_type), shape) for layer in range(shape.num_layers)]

    def _ranking(self, key: str, shape: DecoderShape) -> torch.Tensor:
        if key not in self.content:
            raise self._misfit(f"it has no {key}")
        try:
            heads = msgspec.convert(self.content[key], list[list[int]])
        except msgspec.ValidationError as error:
            raise self._misfit(f"{key} is not a list of channels for each head: {error}") from None
        if len(heads) not in (shape.num_heads, shape.num_kv_heads):
            raise self._misfit(
                f"{key} has {len(heads)} heads, and the model {shape.num_heads} with {shape.num_kv_heads} KV heads"
            )
        for head, channels in enumerate(heads):
            if len(channels) != shape.head_dim:
                raise self._misfit(f"a head of {key} has {len(channels)} channels, and the model's {shape.head_dim}")
            if missing := set(range(shape.head_dim)) - set(channels):
                raise self._misfit(f"head {head} of {key} lacks the channel {min(missing)}")
        # Query heads that share keys share labels too, so their channels go by the sum of their places.
        places = torch.tensor(heads).argsort(dim=1).view(shape.num_kv_heads, -1, shape.head_dim)
        return places.sum(1).argsort(dim=1, stable=True)

    def _misfit(self, reason: str) -> StartupError:
        return StartupError(
            f"the channel file {self.path} does not fit this model: {reason}; make one with `splitserve calibrate`"
        )
