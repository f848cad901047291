"""Gemma 2, and the language model of Gemma 3: norms on both sides of each part, GELU, and sliding windows."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.errors import StartupError
from splitserve.layers.context import StepContext
from splitserve.layers.weights import OffsetRMSNorm
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape, GatedMlp, SelfAttention
from splitserve_kernels.operands import Scoring


class GemmaLayer(nn.Module):
    def __init__(self, shape: DecoderShape, cos_sin: Tensor, window: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.input_layernorm = OffsetRMSNorm(shape.width, shape.norm_eps, dtype)
        self.self_attn = SelfAttention(shape, cos_sin, dtype, window, OffsetRMSNorm)
        self.post_attention_layernorm = OffsetRMSNorm(shape.width, shape.norm_eps, dtype)
        self.pre_feedforward_layernorm = OffsetRMSNorm(shape.width, shape.norm_eps, dtype)
        self.mlp = GatedMlp(shape, dtype)
        self.post_feedforward_layernorm = OffsetRMSNorm(shape.width, shape.norm_eps, dtype)

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        qkv = self.self_attn.qkv_proj(hidden, context, norm=self.input_layernorm)
        attended = self.self_attn.attention(qkv, context, last_tokens_only)
        hidden = context.keep_last_tokens(hidden) if last_tokens_only else hidden
        context, rms_norm = context.after_attention(last_tokens_only), context.kernels.rms_norm
        hidden += rms_norm(self.self_attn.o_proj(attended, context), self.post_attention_layernorm.operand)

        gate, up = self.mlp.gate_up_proj(hidden, context, norm=self.pre_feedforward_layernorm).chunk(2, dim=1)
        outputs = self.mlp.down_proj(functional.gelu(gate, approximate="tanh").mul_(up), context)
        return hidden.add_(rms_norm(outputs, self.post_feedforward_layernorm.operand))


class Gemma(Decoder):
    def __init__(self, blueprint: Blueprint, *, is_third: bool) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        blueprint.require("hidden_activation", "gelu_pytorch_tanh")
        blueprint.require("use_bidirectional_attention", False)
        scoring = Scoring(config.query_pre_attn_scalar**-0.5, None if is_third else config.attn_logit_softcapping)
        bias, logit_cap = config.attention_bias, config.final_logit_softcapping
        shape = DecoderShape.of(
            blueprint, qkv_bias=bias, output_bias=bias, head_norms=is_third, scoring=scoring, variant=logit_cap
        )
        tables = [blueprint.rotary_table(shape.head_dim, kind if is_third else None) for kind in config.layer_types]
        layers = [GemmaLayer(shape, table, blueprint.window(layer), dtype) for layer, table in enumerate(tables)]
        super().__init__(shape, layers, dtype)
        self.embed_tokens.gain = torch.tensor(shape.width**0.5, dtype=dtype, device="cpu").item()
        self.norm = OffsetRMSNorm(shape.width, shape.norm_eps, dtype)
        self._logit_cap: float | None = logit_cap

    def own_name(self, stored_name: str) -> str | None:
        name = re.sub(r"^(model\.|language_model\.)+", "", stored_name)
        return None if name.startswith(("vision_tower.", "multi_modal_projector.")) else name

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        logits = super().logits(hidden, context)
        return logits if self._logit_cap is None else logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)


def gemma2(blueprint: Blueprint) -> Decoder:
    return Gemma(blueprint, is_third=False)


def gemma3(blueprint: Blueprint) -> Decoder:
    if blueprint.dtype == torch.float16:
        raise StartupError("Gemma 3's activations overflow float16; use --dtype bfloat16 or float32")
    return Gemma(blueprint.text, is_third=True)
