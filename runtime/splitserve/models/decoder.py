"""The decoder of Llama, Qwen2 and Qwen3. Modules are named as in their checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext
from splitserve.layers.weights import Embedding, Linear, RMSNorm, StackedLinear
from splitserve_kernels.operands import Rotary


@dataclass(frozen=True)
class DecoderShape:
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


class SelfAttention(nn.Module):
    def __init__(self, shape: DecoderShape, cos_sin: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        query_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj = StackedLinear(shape.width, parts, shape.qkv_bias, dtype)
        self.o_proj = Linear(query_width, shape.width, shape.output_bias, dtype)
        rotary = Rotary(cos_sin)
        if shape.head_norms:
            self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps, dtype)
            self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps, dtype)
            rotary = Rotary(cos_sin, self.q_norm.operand, self.k_norm.operand)
        self.attention = Attention(shape.num_kv_heads, shape.head_dim, rotary)

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext, last_tokens_only: bool) -> Tensor:
        attended = self.attention(self.qkv_proj(hidden, context, norm=norm), context, last_tokens_only)
        residual = context.keep_last_tokens(hidden) if last_tokens_only else hidden
        return self.o_proj(attended, context.after_attention(last_tokens_only), residual=residual)


class GatedMlp(nn.Module):
    def __init__(self, shape: DecoderShape, dtype: torch.dtype) -> None:
        super().__init__()
        parts = {"gate_proj": shape.mlp_width, "up_proj": shape.mlp_width}
        self.gate_up_proj = StackedLinear(shape.width, parts, shape.mlp_bias, dtype)
        self.down_proj = Linear(shape.mlp_width, shape.width, shape.mlp_bias, dtype)

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext) -> Tensor:
        return self.down_proj(self.gate_up_proj(hidden, context, norm=norm, gated=True), context, residual=hidden)


class DecoderLayer(nn.Module):
    def __init__(self, shape: DecoderShape, cos_sin: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.self_attn = SelfAttention(shape, cos_sin, dtype)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.mlp = GatedMlp(shape, dtype)

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        hidden = self.self_attn(hidden, self.input_layernorm, context, last_tokens_only)
        return self.mlp(hidden, self.post_attention_layernorm, context.after_attention(last_tokens_only))


class Decoder(nn.Module):
    def __init__(self, shape: DecoderShape, cos_sin: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = Embedding(shape.vocab_size, shape.width, dtype)
        self.layers = nn.ModuleList(DecoderLayer(shape, cos_sin, dtype) for _ in range(shape.num_layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.lm_head = Linear(shape.width, shape.vocab_size, False, dtype)
        if shape.tied_head:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """From embeddings, [token, channel], which it overwrites, to hidden states before the final norm.

        With `last_tokens_only` those are [entry, channel]. Of the other tokens, the last layer then needs only KV.
        """
        for index, layer in enumerate(self.layers, start=1):
            hidden = layer(hidden, context, last_tokens_only and index == self.shape.num_layers)
        return hidden

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(hidden, context, norm=self.norm)
