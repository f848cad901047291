"""An EAGLE-3 head as it is trained.

It computes what the published layout does, in other coordinates: features, embeddings and the target's rows are
whitened first, so that no few loud dimensions take all the gradient. `published` folds those maps into the weights.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-6
ROPE_THETA = 1e6
MAX_UNGROUPED_WIDTH = 1024


@dataclass(frozen=True)
class HeadShape:
    width: int
    head_dim: int
    num_heads: int
    num_kv_heads: int
    mlp_width: int

    @classmethod
    def for_width(cls, width: int) -> "HeadShape":
        """A token's embedding reaches the output through the values alone, so narrow heads do not group them."""
        head_dim = next((size for size in (128, 64, 32) if width % size == 0 and width >= 8 * size), 16)
        num_heads = width // head_dim
        num_kv_heads = num_heads if width <= MAX_UNGROUPED_WIDTH else math.gcd(num_heads, 8)
        return cls(width, head_dim, num_heads, num_kv_heads, 256 * math.ceil(width / 96))


class Bases(NamedTuple):
    """What stays fixed in training. The maps multiply from the right."""

    features: Tensor  # [3, width, width]
    embeddings: Tensor  # [width, width]
    rows: Tensor  # [hot tokens, width]


class KeysAndValues(NamedTuple):
    keys: Tensor  # [KV heads, tokens, head_dim]
    values: Tensor


class Head(nn.Module):
    def __init__(self, shape: HeadShape, bases: Bases) -> None:
        super().__init__()
        self.shape = shape
        self.bases = bases
        width, query_width, kv_width = (
            shape.width,
            shape.num_heads * shape.head_dim,
            shape.num_kv_heads * shape.head_dim,
        )
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.q_proj = nn.Linear(2 * width, query_width, bias=False)
        self.k_proj = nn.Linear(2 * width, kv_width, bias=False)
        self.v_proj = nn.Linear(2 * width, kv_width, bias=False)
        self.o_proj = nn.Linear(query_width, width, bias=False)
        self.gate_proj = nn.Linear(width, shape.mlp_width, bias=False)
        self.up_proj = nn.Linear(width, shape.mlp_width, bias=False)
        self.down_proj = nn.Linear(shape.mlp_width, width, bias=False)
        # The hot tokens' rows learn only through this map, which they share, so rare tokens learn from common ones.
        self.readout = nn.Linear(width, width, bias=False)

    def whitened(self, features: Tensor) -> Tensor:
        parts = features.float().chunk(3, dim=1)
        return torch.cat([part @ basis for part, basis in zip(parts, self.bases.features, strict=True)], 1)

    def read(self, features: Tensor) -> Tensor:
        """The target's features [tokens, 3 * width] as states [tokens, width]."""
        states: Tensor = self.fc(self.whitened(features))
        return states.float()

    def inputs(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """[tokens, 2 * width]. Each state comes with the embedding of the token after it."""
        return torch.cat([normed(embeddings) @ self.bases.embeddings, normed(states)], 1)

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> KeysAndValues:
        return KeysAndValues(_rotated(self._split(self.k_proj(inputs)), positions), self._split(self.v_proj(inputs)))

    def forward(self, inputs: Tensor, states: Tensor, positions: Tensor, past: KeysAndValues, sees: Tensor) -> Tensor:
        """The next states. `sees` is [tokens, tokens of `past`]."""
        queries = _rotated(self._split(self.q_proj(inputs)), positions)
        keys, values = (each.repeat_interleave(len(queries) // len(each), 0)[None] for each in past)
        mixed = F.scaled_dot_product_attention(queries[None], keys, values, sees)[0]
        states = states + self.o_proj(mixed.transpose(0, 1).flatten(1))
        hidden = normed(states)
        output: Tensor = states + self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(self.readout(normed(states)) * self.shape.width**-0.5, self.bases.rows).float()

    @torch.no_grad()
    def published(self) -> dict[str, Tensor]:
        """The weights under the names, and in the coordinates, of EAGLE-3 checkpoints."""
        parts = zip(self.fc.weight.chunk(3, dim=1), self.bases.features, strict=True)
        weights = {
            "fc": torch.cat([part @ basis.T for part, basis in parts], 1),
            "midlayer.self_attn.o_proj": self.o_proj.weight,
            "lm_head": self.bases.rows @ self.readout.weight * self.shape.width**-0.5,
        }
        for name in ("q_proj", "k_proj", "v_proj"):
            of_embedding, of_state = getattr(self, name).weight.chunk(2, dim=1)
            weights[f"midlayer.self_attn.{name}"] = torch.cat([of_embedding @ self.bases.embeddings.T, of_state], 1)
        for name in ("gate_proj", "up_proj", "down_proj"):
            weights[f"midlayer.mlp.{name}"] = getattr(self, name).weight
        # A projection follows each norm, and learns what its scales would.
        for name in ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm"):
            weights[name] = torch.ones(self.shape.width)
        return {f"{name}.weight": weight.detach() for name, weight in weights.items()}

    def _split(self, projected: Tensor) -> Tensor:
        return projected.reshape(len(projected), -1, self.shape.head_dim).transpose(0, 1)


def normed(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors.float(), vectors.shape[-1:], eps=NORM_EPS)


def _rotated(heads: Tensor, positions: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    num_pairs = first.shape[-1]
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(num_pairs, device=heads.device) / num_pairs)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
