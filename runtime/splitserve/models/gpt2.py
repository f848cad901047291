"""GPT-2: learnt positions, layer norms, a plain MLP, and matrices that are stored transposed."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext
from splitserve.layers.division import Division
from splitserve.layers.weights import Embedding, LayerNorm, Linear, TransposedLinear, projections
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape
from splitserve_kernels.operands import Rotary, Scoring

NAMES = {"h": "layers", "wte": "embed_tokens", "ln_f": "norm"}


class Gpt2Layer(nn.Module):
    def __init__(self, shape: DecoderShape, rotary: Rotary, dtype: torch.dtype) -> None:
        super().__init__()

        def linear(num_inputs: int, num_outputs: int) -> Linear:
            return TransposedLinear(num_inputs, num_outputs, True, dtype)

        width, mlp_width = shape.width, shape.mlp_width
        self.ln_1 = LayerNorm(width, shape.norm_eps, dtype)
        self.attn = nn.ModuleDict({"c_attn": linear(width, 3 * width), "c_proj": linear(width, width)})
        self.attention = Attention(shape.num_heads, shape.head_dim, rotary)
        self.ln_2 = LayerNorm(width, shape.norm_eps, dtype)
        self.mlp = nn.ModuleDict({"c_fc": linear(width, mlp_width), "c_proj": linear(mlp_width, width)})

    def divide(self, division: Division) -> None:
        num_heads = self.attention.cache_kind.num_kv_heads
        heads, _ = division.heads(num_heads, num_heads)
        qkv, output = projections(self.attn).values()
        division.cut_attention(qkv, output, heads, heads)
        division.cut_cache(self.attention, heads)
        division.cut_mlp(*projections(self.mlp).values())

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        attended = self.attention(self.attn["c_attn"](self.ln_1(hidden), context), context, last_tokens_only)
        hidden = context.keep_last_tokens(hidden) if last_tokens_only else hidden
        context = context.after_attention(last_tokens_only)
        hidden = self.attn["c_proj"](attended, context, residual=hidden)
        activated = functional.gelu(self.mlp["c_fc"](self.ln_2(hidden), context), approximate="tanh")
        return self.mlp["c_proj"](activated, context, residual=hidden)


class Gpt2(Decoder):
    def __init__(self, blueprint: Blueprint) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        blueprint.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        blueprint.require("scale_attn_by_inverse_layer_idx", False)
        blueprint.require("add_cross_attention", False)
        if blueprint.context_length > config.n_positions:
            raise StartupError(f"GPT-2 has learnt {config.n_positions} positions, and no --context-length adds more")
        shape = DecoderShape.of(
            blueprint,
            mlp_width=blueprint.setting("n_inner", 4 * config.n_embd),
            norm_eps=config.layer_norm_epsilon,
            scoring=Scoring() if config.scale_attn_weights else Scoring(scale=1.0),
        )
        rotary = Rotary(blueprint.still_table(shape.head_dim), scoring=shape.scoring)
        super().__init__(shape, (Gpt2Layer(shape, rotary, dtype) for _ in range(shape.num_layers)), dtype)
        self.wpe = Embedding(config.n_positions, shape.width, dtype)
        self.norm = LayerNorm(shape.width, shape.norm_eps, dtype)

    def own_name(self, stored_name: str) -> str | None:
        if re.search(r"\.attn\.(masked_)?bias$", stored_name):  # the causal mask
            return None
        first, dot, rest = stored_name.removeprefix("transformer.").partition(".")
        return NAMES.get(first, first) + dot + rest

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        return super().forward(hidden.add_(self.wpe(context.batch.positions)), context, last_tokens_only)

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(self.norm(hidden), context)
