"""Llama, and the families that differ from it by a flag."""

from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape, dense_layers


def llama(blueprint: Blueprint) -> Decoder:
    bias = blueprint.config.attention_bias
    return _dense(blueprint, qkv_bias=bias, output_bias=bias, mlp_bias=blueprint.config.mlp_bias, windows=None)


def mistral(blueprint: Blueprint) -> Decoder:
    return _dense(blueprint)


def phi3(blueprint: Blueprint) -> Decoder:
    return _dense(blueprint, is_stacked=True)


def qwen2(blueprint: Blueprint) -> Decoder:
    return _dense(blueprint, qkv_bias=True)


def qwen3(blueprint: Blueprint) -> Decoder:
    bias = blueprint.config.attention_bias
    return _dense(blueprint, qkv_bias=bias, output_bias=bias, head_norms=True)


def _dense(blueprint: Blueprint, **flags: bool | None) -> Decoder:
    shape = DecoderShape.of(blueprint, **flags)
    return Decoder(shape, dense_layers(blueprint, shape), blueprint.dtype)
