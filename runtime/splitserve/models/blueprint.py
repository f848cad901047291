"""What a family builds its model from."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.layers.rotary import rotary_table


@dataclass(frozen=True)
class Blueprint:
    """A family is a function from this to a model. It runs on the meta device, and refuses what it cannot serve.

    Tables are computed on the host and then moved. A GPU's powers and cosines differ in their last bits, so a model
    that is loaded there would not answer quite as one that is offloaded.
    """

    config: PreTrainedConfig
    context_length: int
    dtype: torch.dtype
    device: torch.device  # of the tables that no checkpoint holds
    _tables: dict[tuple[int, str | None], Tensor] = field(default_factory=dict)

    @property
    def text(self) -> "Blueprint":
        """Of the language model, where the checkpoint has more than that."""
        return replace(self, config=self.config.get_text_config(decoder=True))

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.config, name, None)
        return default if value is None else value

    def require(self, name: str, *supported: object) -> None:
        if (value := self.setting(name, supported[0])) not in supported:
            these = ", ".join(map(repr, supported))
            raise StartupError(f"{name} is {value!r} in config.json; for {self.config.model_type} it must be {these}")

    def rotary_table(self, head_dim: int, layer_type: str | None = None) -> Tensor:
        """Shared by all layers that ask alike."""
        if (key := (head_dim, layer_type)) not in self._tables:
            with torch.device("cpu"):
                table = rotary_table(self.config, head_dim, self.context_length, layer_type)
            self._tables[key] = table.to(self.device)
        return self._tables[key]

    def still_table(self, head_dim: int) -> Tensor:
        """For a model whose positions are not rotary, or that rotates by itself."""
        if (key := (head_dim, "still")) not in self._tables:
            self._tables[key] = torch.zeros(self.context_length, head_dim, device=self.device)
            self._tables[key][:, : head_dim // 2] = 1
        return self._tables[key]

    def window(self, layer: int) -> int:
        """How many tokens that layer sees, or 0 for all. A window that no request can outgrow is none."""
        layer_types, window = self.setting("layer_types"), self.setting("sliding_window", 0)
        if layer_types and layer_types[layer] not in ("full_attention", "sliding_attention"):
            raise StartupError(f"layers of the type {layer_types[layer]!r} are not supported")
        is_sliding = not layer_types or layer_types[layer] == "sliding_attention"
        return int(window) if is_sliding and window < self.context_length else 0
