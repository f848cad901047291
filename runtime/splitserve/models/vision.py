"""What the families that take images have in common."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder
from splitserve.protocol.info import VisionInfo


class VisionDecoder(Decoder):
    """A decoder, some of whose tokens get their embeddings from a picture."""

    vision: VisionInfo
    values_per_patch: int  # that the encoder holds at once, at most

    def encode(self, pixels: Tensor) -> Tensor:
        """From [channel, y, x] to [token, channel], row after row."""
        raise NotImplementedError


class TileDecoder(VisionDecoder):
    """A decoder whose text attends to pictures across. Its `encode` gives [position, tile, channel]."""

    tile_patches: int
    # For each cross-attention layer, from [patch, channel] to [patch, keys or values, head, channel].
    patch_projections: nn.ModuleDict


def vision_tower(tower_type: Any, blueprint: Blueprint) -> nn.Module:
    """One of transformers' own. It has no cache, so there is nothing in it for an engine to do better."""
    config: PreTrainedConfig = copy.deepcopy(blueprint.config.vision_config)
    tower: nn.Module = tower_type._from_config(config, dtype=blueprint.dtype, attn_implementation="sdpa")
    return tower.requires_grad_(False).eval()
