"""Mixtral and Qwen3-MoE: Llama's attention, with experts in place of the MLP."""

import re

from torch import nn

from splitserve.layers.experts import Experts
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderLayer, DecoderShape, GatedMlp, self_attention
from splitserve_kernels.operands import Routing

MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Mixtral(Decoder):
    def __init__(self, blueprint: Blueprint) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        routing = Routing(config.num_local_experts, config.num_experts_per_tok, is_normalised=True)
        shape = DecoderShape.of(blueprint, mlp_width=routing.num_chosen * config.intermediate_size, variant=routing)
        mlps = [Experts(shape.width, config.intermediate_size, routing, dtype) for _ in range(shape.num_layers)]
        super().__init__(shape, _layers(blueprint, shape, [*mlps]), dtype)

    def own_name(self, stored_name: str) -> str | None:
        return re.sub(r"\w+", lambda word: MIXTRAL_NAMES.get(word[0], word[0]), stored_name.removeprefix("model."))


def qwen3_moe(blueprint: Blueprint) -> Decoder:
    config, dtype, bias = blueprint.config, blueprint.dtype, blueprint.config.attention_bias
    routing = Routing(config.num_experts, config.num_experts_per_tok, is_normalised=config.norm_topk_prob)
    shape = DecoderShape.of(blueprint, qkv_bias=bias, output_bias=bias, head_norms=True, variant=routing)

    def mlp(layer: int) -> nn.Module:
        if layer in blueprint.setting("mlp_only_layers", ()) or (layer + 1) % config.decoder_sparse_step:
            return GatedMlp(shape, dtype)
        return Experts(shape.width, config.moe_intermediate_size, routing, dtype)

    return Decoder(shape, _layers(blueprint, shape, [mlp(layer) for layer in range(shape.num_layers)]), dtype)


def _layers(blueprint: Blueprint, shape: DecoderShape, mlps: list[nn.Module]) -> list[DecoderLayer]:
    blueprint.require("hidden_act", "silu")
    return [
        DecoderLayer(shape, self_attention(blueprint, shape, layer), mlp, blueprint.dtype)
        for layer, mlp in enumerate(mlps)
    ]
