"""Decoders that draw no token: bare ones, which embed, and those with a classifier in place of their output layer."""

from collections.abc import Mapping
from functools import partial

from torch import nn

from splitserve.layers.pooling import Dense, NoHead
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, Family

OTHER_STEMS = {"GPT2LMHeadModel": "GPT2", "Gemma3ForCausalLM": "Gemma3Text", "Gemma3ForConditionalGeneration": "Gemma3"}


def variants_of(families: Mapping[str, Family]) -> dict[str, Family]:
    """By architecture. Each family that generates has them."""
    stems = {name.removesuffix("ForCausalLM"): name for name in families if name.endswith("ForCausalLM")}
    stems |= {stem: name for name, stem in OTHER_STEMS.items()}
    variants: dict[str, Family] = {"Qwen2ForRewardModel": partial(_reward_model, families["Qwen2ForCausalLM"])}
    for stem, name in stems.items():
        variants[f"{stem}Model"] = partial(_bare, families[name])
        variants[f"{stem}ForSequenceClassification"] = partial(_classifier, families[name])
    return variants


def drop_head(model: Decoder) -> None:
    model.set_submodule("lm_head", NoHead())
    model.replays_graphs = False  # they are made for decoding


def _bare(family: Family, blueprint: Blueprint) -> Decoder:
    model = family(blueprint)
    drop_head(model)
    return model


def _classifier(family: Family, blueprint: Blueprint) -> Decoder:
    model = _bare(family, blueprint)
    model.score = Dense(model.shape.width, blueprint.setting("num_labels"), False, blueprint.dtype)
    return model


def _reward_model(family: Family, blueprint: Blueprint) -> Decoder:
    model = _bare(family, blueprint)
    width, dtype = model.shape.width, blueprint.dtype
    model.score = nn.Sequential(Dense(width, width, True, dtype), nn.ReLU(), Dense(width, 1, True, dtype))
    return model
