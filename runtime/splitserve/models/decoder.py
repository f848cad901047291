"""The decoder that most families share. Modules are named as in Llama's checkpoints."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.distributed.peers import Peers
from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext
from splitserve.layers.cuts import Share
from splitserve.layers.division import Division
from splitserve.layers.weights import Embedding, Linear, RMSNorm, StackedLinear
from splitserve.models.blueprint import Blueprint
from splitserve_kernels.operands import Rotary, Scoring


@dataclass(frozen=True)
class DecoderShape:
    """Weights can replace a model's own only if all of this is equal."""

    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    is_stacked: bool = False  # the checkpoint has one matrix for queries, keys and values, and one for gate and up
    scoring: Scoring = Scoring()  # noqa: RUF009
    windows: Hashable = None  # None if the family has none, whatever config.json says
    variant: Hashable = None  # what else the family computes with

    @classmethod
    def of(cls, blueprint: Blueprint, **differences: Any) -> "DecoderShape":
        """From the settings that Llama's config.json has."""
        config, setting = blueprint.config, blueprint.setting
        usual = {
            "vocab_size": config.vocab_size,
            "width": config.hidden_size,
            "mlp_width": setting("intermediate_size", 4 * config.hidden_size),
            "num_layers": config.num_hidden_layers,
            "num_heads": config.num_attention_heads,
            "num_kv_heads": setting("num_key_value_heads", config.num_attention_heads),
            "head_dim": setting("head_dim") or config.hidden_size // config.num_attention_heads,
            "norm_eps": setting("rms_norm_eps"),
            "tied_head": setting("tie_word_embeddings", False),
            "windows": (setting("sliding_window"), *setting("layer_types", ())),
        }
        shape = cls(**usual | differences)
        if shape.num_heads % shape.num_kv_heads:
            raise StartupError(f"{shape.num_heads} attention heads do not divide among {shape.num_kv_heads} KV heads")
        return shape


class SelfAttention(nn.Module):
    def __init__(
        self, shape: DecoderShape, cos_sin: Tensor, dtype: torch.dtype, window: int = 0, norm: type[RMSNorm] = RMSNorm
    ) -> None:
        super().__init__()
        query_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj = _stacked(shape, parts, shape.qkv_bias, dtype)
        self.o_proj = Linear(query_width, shape.width, shape.output_bias, dtype)
        rotary = Rotary(cos_sin, scoring=shape.scoring)
        if shape.head_norms:
            self.q_norm = norm(shape.head_dim, shape.norm_eps, dtype)
            self.k_norm = norm(shape.head_dim, shape.norm_eps, dtype)
            rotary = rotary._replace(query_norm=self.q_norm.operand, key_norm=self.k_norm.operand)
        self.attention = Attention(shape.num_kv_heads, shape.head_dim, rotary, window)
        self._num_heads = shape.num_heads, shape.num_kv_heads

    def divide(self, division: Division) -> None:
        heads, kv_heads = division.heads(*self._num_heads)
        division.cut_attention(self.qkv_proj, self.o_proj, heads, kv_heads)
        division.cut_cache(self.attention, kv_heads)

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext, last_tokens_only: bool) -> Tensor:
        attended = self.attention(self.qkv_proj(hidden, context, norm=norm), context, last_tokens_only)
        residual = context.keep_last_tokens(hidden) if last_tokens_only else hidden
        return self.o_proj(attended, context.after_attention(last_tokens_only), residual=residual)


class GatedMlp(nn.Module):
    def __init__(self, shape: DecoderShape, dtype: torch.dtype, width: int | None = None) -> None:
        super().__init__()
        width = width or shape.mlp_width
        self.gate_up_proj = _stacked(shape, {"gate_proj": width, "up_proj": width}, shape.mlp_bias, dtype)
        self.down_proj = Linear(width, shape.width, shape.mlp_bias, dtype)

    def divide(self, division: Division) -> None:
        division.cut_mlp(self.gate_up_proj, self.down_proj)

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext) -> Tensor:
        return self.down_proj(self.gate_up_proj(hidden, context, norm=norm, gated=True), context, residual=hidden)


class DecoderLayer(nn.Module):
    """Both parts take the norm before them, and add their result to the hidden states."""

    def __init__(self, shape: DecoderShape, attention: nn.Module, mlp: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.mlp = mlp

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        hidden = self.self_attn(hidden, self.input_layernorm, context, last_tokens_only)
        return self.mlp(hidden, self.post_attention_layernorm, context.after_attention(last_tokens_only))


class Decoder(nn.Module):
    """All that the runner and the loader know of a model."""

    replays_graphs = True  # nothing in its forward pass waits for the device
    share = Share()

    def __init__(self, shape: DecoderShape, layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = Embedding(shape.vocab_size, shape.width, dtype)
        self.layers = nn.ModuleList(layers)
        self.norm: nn.Module = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.lm_head = Linear(shape.width, shape.vocab_size, False, dtype)
        if shape.tied_head:
            self.lm_head.weight = self.embed_tokens.weight

    def own_name(self, stored_name: str) -> str | None:
        """What a checkpoint's tensor is called here, or None if the model has no use for it."""
        return stored_name.removeprefix("model.")

    def held_name(self, stored_name: str) -> str | None:
        """The same, or None if only other ranks hold it."""
        name = self.own_name(stored_name)
        return None if name is None or self.share.lacks(name) else name

    def divide(self, division: Division) -> None:
        division.cut_vocabulary(self.embed_tokens)
        division.cut_vocabulary(self.lm_head)

    def keep_stage(self, stages: Peers) -> None:
        """Give up what only other stages use, besides the layers, the embedding and the output layer."""

    def check_loaded(self) -> None:
        """Raises `StartupError` for a flaw that shows only with the weights in place."""

    def parts_used_apart(self) -> list[nn.Module]:
        """Of its layers, those that run while their layer does not."""
        return []

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """From embeddings, [token, channel], which it overwrites, to hidden states before the final norm.

        With `last_tokens_only` those are [entry, channel]. Of the other tokens, the last layer then needs only KV.
        """
        for index, layer in enumerate(self.layers):
            if index in context.taps:
                context.taps[index].copy_(hidden)
            hidden = layer(hidden, context, last_tokens_only and index + 1 == self.shape.num_layers)
        return hidden

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(hidden, context, norm=self.norm)


Family = Callable[[Blueprint], Decoder]


def self_attention(blueprint: Blueprint, shape: DecoderShape, layer: int) -> SelfAttention:
    window = blueprint.window(layer) if shape.windows else 0
    return SelfAttention(shape, blueprint.rotary_table(shape.head_dim), blueprint.dtype, window)


def dense_layers(blueprint: Blueprint, shape: DecoderShape) -> list[DecoderLayer]:
    blueprint.require("hidden_act", "silu")
    return [
        DecoderLayer(shape, self_attention(blueprint, shape, layer), GatedMlp(shape, blueprint.dtype), blueprint.dtype)
        for layer in range(shape.num_layers)
    ]


def _stacked(shape: DecoderShape, parts: dict[str, int], bias: bool, dtype: torch.dtype) -> Linear:
    if shape.is_stacked:
        return Linear(shape.width, sum(parts.values()), bias, dtype)
    return StackedLinear(shape.width, parts, bias, dtype)
