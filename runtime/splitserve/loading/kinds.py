"""Tells a model's kinds from its config alone, so that a refused pair ends a start before any weight is fetched."""

from collections.abc import Set

import torch

from splitserve.cache.groups import Latent
from splitserve.layers.attention import caching_layers
from splitserve.loading.config import ModelConfig
from splitserve.models.bert import Encoder
from splitserve.models.dividing import has_experts
from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.models.families import outline_model
from splitserve.models.foreign import ForeignDecoder
from splitserve.models.vision import TileDecoder, VisionDecoder
from splitserve.options.compatibility import Feature, Kind, refuse_pairs


def check_features(config: ModelConfig, features: Set[Feature]) -> None:
    """Raises `StartupError` if this model cannot have one of them."""
    if config.quantization is not None:
        features = {*features, Feature.QUANTIZED_WEIGHTS}
    if features:  # a plain start is spared the outline
        refuse_pairs({*features, *kinds_of(config)})


def kinds_of(config: ModelConfig) -> set[Kind]:
    model = outline_model(config.transformers, config.context_length, config.dtype, torch.device("cpu"))
    caches = {layer.cache_kind for layer in caching_layers(model)}
    windows = [cache.window for cache in caches]
    pooling, vision = config.pooling, model.vision if isinstance(model, VisionDecoder) else None
    findings = {
        Kind.ALL_SLIDING: windows and all(windows),
        Kind.CROSS_VISION: isinstance(model, TileDecoder),
        Kind.DENSE: not has_experts(model),
        Kind.ENCODER: isinstance(model, Encoder),
        Kind.ENCODER_DECODER: isinstance(model, EncoderDecoder),
        Kind.FOREIGN: isinstance(model, ForeignDecoder),
        Kind.HYBRID: any(windows) and not all(windows),
        Kind.LATENT: any(isinstance(cache, Latent) for cache in caches),
        Kind.POOLING: pooling,
        Kind.READS_EVERY_TOKEN: isinstance(model, Encoder) or (pooling and pooling.modes != ("lasttoken",)),
        Kind.TEXT_ONLY: vision is None,
        Kind.TILED_VISION: vision and (vision.tile_side or vision.max_tiles),
    }
    return {kind for kind, applies in findings.items() if applies}
