"""DeepSeek-V2 and V3: latent attention, and routed experts beside shared ones."""

import math
import re

import torch
from torch import Tensor, nn

from splitserve.errors import StartupError
from splitserve.layers.context import StepContext
from splitserve.layers.division import Division, Section
from splitserve.layers.experts import Experts
from splitserve.layers.latent_attention import LatentAttention, LatentSizes
from splitserve.layers.weights import Linear, RMSNorm, StackedLinear
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderLayer, DecoderShape, GatedMlp
from splitserve_kernels.operands import LatentRotary, Routing

LATENT_NORM_EPS = 1e-6  # whatever config.json says of the other norms


class DeepseekAttention(nn.Module):
    def __init__(self, blueprint: Blueprint, shape: DecoderShape, sizes: LatentSizes) -> None:
        super().__init__()
        dtype, query_rank = blueprint.dtype, blueprint.config.q_lora_rank
        query_width = sizes.num_heads * (sizes.key_dim + sizes.rotary_dim)
        queries = {"q_a_proj": query_rank} if query_rank else {"q_proj": query_width}
        parts = queries | {"kv_a_proj_with_mqa": sizes.rank + sizes.rotary_dim}
        self.qkv_proj = StackedLinear(shape.width, parts, False, dtype)
        self.q_a_layernorm = RMSNorm(query_rank, LATENT_NORM_EPS, dtype) if query_rank else None
        self.q_b_proj = Linear(query_rank, query_width, False, dtype) if query_rank else None
        self.kv_a_layernorm = RMSNorm(sizes.rank, LATENT_NORM_EPS, dtype)
        cos_sin, is_interleaved = blueprint.rotary_table(sizes.rotary_dim), blueprint.setting("rope_interleave", True)
        rotary = LatentRotary(cos_sin, self.kv_a_layernorm.operand, is_interleaved, _softmax_scale(blueprint, sizes))
        self.kv_b_proj = LatentAttention(sizes, rotary, dtype)
        self.o_proj = Linear(sizes.num_heads * sizes.value_dim, shape.width, False, dtype)
        self._sizes = sizes

    def divide(self, division: Division) -> None:
        sizes = self._sizes
        heads, _ = division.heads(sizes.num_heads, 1)
        queries, latent_width = heads.channels(sizes.key_dim + sizes.rotary_dim), sizes.rank + sizes.rotary_dim
        if self.q_b_proj is None:
            division.cut_outputs(self.qkv_proj, queries, Section(latent_width, range(latent_width)))
        else:
            division.cut_outputs(self.q_b_proj, queries)
        self.kv_b_proj.keep_heads(heads, division)
        division.cut_inputs(self.o_proj, heads.channels(sizes.value_dim))

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext, last_tokens_only: bool) -> Tensor:
        queries, latents = self.qkv_proj(hidden, context, norm=norm).split(list(self.qkv_proj.parts.values()), dim=1)
        if self.q_b_proj is not None:
            queries = self.q_b_proj(queries.contiguous(), context, norm=self.q_a_layernorm)
        attended = self.kv_b_proj(queries, latents, context, last_tokens_only)
        residual = context.keep_last_tokens(hidden) if last_tokens_only else hidden
        return self.o_proj(attended, context.after_attention(last_tokens_only), residual=residual)


class DeepseekExperts(Experts):
    def __init__(self, blueprint: Blueprint, shape: DecoderShape, routing: Routing) -> None:
        width, num_shared = blueprint.config.moe_intermediate_size, blueprint.config.n_shared_experts
        super().__init__(shape.width, width, routing, blueprint.dtype, router_dtype=torch.float32)
        self.shared_experts = GatedMlp(shape, blueprint.dtype, num_shared * width) if num_shared else None

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext) -> Tensor:
        inputs = context.kernels.rms_norm(hidden, norm.operand)
        if (shared := self.shared_experts) is not None:
            hidden = shared.down_proj(shared.gate_up_proj(inputs, context, gated=True), context, residual=hidden)
        return self.add_routed(inputs, hidden, context)


class Deepseek(Decoder):
    def __init__(self, blueprint: Blueprint, routing: Routing) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        for name, supported in (("hidden_act", "silu"), ("attention_bias", False), ("mlp_bias", False)):
            blueprint.require(name, supported)
        blueprint.require("moe_layer_freq", 1)
        dims = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        sizes = LatentSizes(config.num_attention_heads, config.kv_lora_rank, *dims)
        shape = DecoderShape.of(blueprint, num_kv_heads=1, variant=(routing, sizes))

        def layer(index: int) -> DecoderLayer:
            is_dense = index < config.first_k_dense_replace
            mlp = GatedMlp(shape, dtype) if is_dense else DeepseekExperts(blueprint, shape, routing)
            return DecoderLayer(shape, DeepseekAttention(blueprint, shape, sizes), mlp, dtype)

        super().__init__(shape, map(layer, range(shape.num_layers)), dtype)

    def own_name(self, stored_name: str) -> str | None:
        layer = re.match(r"(?:model\.)?layers\.(\d+)\.", stored_name)
        is_draft = layer is not None and int(layer[1]) >= self.shape.num_layers  # it predicts the token after the next
        return None if is_draft else super().own_name(stored_name)


def deepseek_v2(blueprint: Blueprint) -> Decoder:
    blueprint.require("topk_method", "greedy", "group_limited_greedy")
    blueprint.require("scoring_func", "softmax")
    blueprint.require("norm_topk_prob", False)
    return Deepseek(blueprint, _routing(blueprint, is_grouped=blueprint.config.topk_method == "group_limited_greedy"))


def deepseek_v3(blueprint: Blueprint) -> Decoder:
    blueprint.require("topk_method", "noaux_tc")
    blueprint.require("scoring_func", "sigmoid")
    routing = _routing(blueprint, is_grouped=True)
    return Deepseek(blueprint, routing._replace(is_sigmoid=True, is_normalised=blueprint.config.norm_topk_prob))


def _routing(blueprint: Blueprint, *, is_grouped: bool) -> Routing:
    config = blueprint.config
    groups: tuple[int, int] = (1, 1)
    if is_grouped:
        groups = blueprint.setting("n_group", 1), blueprint.setting("topk_group", 1)
    if groups[0] < 1 or config.n_routed_experts % groups[0]:
        raise StartupError(f"{config.n_routed_experts} experts do not divide into {groups[0]} groups")
    return Routing(config.n_routed_experts, config.num_experts_per_tok, *groups, scale=config.routed_scaling_factor)


def _softmax_scale(blueprint: Blueprint, sizes: LatentSizes) -> float:
    """YaRN sharpens the scores of all channels here, and not only of the rotary ones."""
    rope = blueprint.config.rope_parameters
    factor = 1 if rope.get("rope_type", "default") == "default" else max(rope.get("factor") or 1, 1)
    return (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(factor)) ** 2 / math.sqrt(
        sizes.key_dim + sizes.rotary_dim
    )
