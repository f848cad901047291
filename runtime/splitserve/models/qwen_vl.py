"""Qwen2-VL and Qwen2.5-VL: a Qwen2 that sees an image at its own size, and knows each token's row and column."""

import re
from typing import Any

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.layers.grid_rotary import GridAttention, GridRotary
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import DecoderLayer, DecoderShape, GatedMlp, SelfAttention
from splitserve.models.vision import VisionDecoder, vision_tower
from splitserve.protocol.info import VisionInfo
from splitserve.quiet import quiet_import

MAX_PICTURE_TOKENS = 16384
DEFAULT_SECTIONS = (16, 24, 24)
DEFAULT_TOWER_THETA = 10000.0


class QwenVl(VisionDecoder):
    def __init__(self, blueprint: Blueprint, tower_type: Any, values_per_patch: int) -> None:
        config, text, tower = blueprint.config, blueprint.text, blueprint.config.vision_config
        text.require("hidden_act", "silu")
        shape = DecoderShape.of(text, qkv_bias=True, tied_head=config.tie_word_embeddings)
        super().__init__(shape, [_layer(text, shape, index) for index in range(shape.num_layers)], blueprint.dtype)
        sections = text.config.rope_parameters.get("mrope_section", DEFAULT_SECTIONS)
        if 2 * sum(sections) != shape.head_dim:
            raise StartupError(f"mrope_section is {list(sections)}, and must add up to {shape.head_dim // 2}")
        self.grid_rotary = GridRotary(text.rotary_table(shape.head_dim), sections)
        self.visual = vision_tower(tower_type, blueprint)
        self._fill_tower_frequencies(blueprint)
        self._patching = tower.spatial_merge_size, tower.patch_size, tower.temporal_patch_size
        self.vision = VisionInfo(
            image_token_id=config.image_token_id,
            token_side=tower.patch_size * tower.spatial_merge_size,
            patches_per_token=tower.spatial_merge_size**2,
            max_picture_tokens=min(MAX_PICTURE_TOKENS, blueprint.context_length),
        )
        self.values_per_patch = values_per_patch

    def own_name(self, stored_name: str) -> str | None:
        return re.sub(r"^(model\.)?(language_model\.)?", "", stored_name)

    def encode(self, pixels: Tensor) -> Tensor:
        """The tower takes a token's patches one after the other, each as a clip of equal frames."""
        merge, patch, num_frames = self._patching
        grid = torch.tensor([[1, pixels.shape[1] // patch, pixels.shape[2] // patch]], device=pixels.device)
        cut = pixels.unflatten(2, (-1, merge, patch)).unflatten(1, (-1, merge, patch))
        patches = cut.permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)  # [patch, channel, y, x]
        clips = patches[:, :, None].expand(-1, -1, num_frames, -1, -1)
        return self.visual(clips.flatten(1), grid_thw=grid).pooler_output

    def _fill_tower_frequencies(self, blueprint: Blueprint) -> None:
        """No checkpoint holds them, and on the meta device the tower could not work them out."""
        rope = getattr(blueprint.config.vision_config, "rope_parameters", None) or {}
        for name, buffer in list(self.visual.named_buffers(remove_duplicate=False)):
            path, _, kind = name.rpartition(".")
            if kind.endswith("inv_freq"):
                exponents = torch.arange(len(buffer), device="cpu") / len(buffer)
                frequencies = rope.get("rope_theta", DEFAULT_TOWER_THETA) ** -exponents
                setattr(self.visual.get_submodule(path), kind, frequencies.to(blueprint.device))


def qwen2_vl(blueprint: Blueprint) -> QwenVl:
    with quiet_import():
        from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

    tower = blueprint.config.vision_config
    return QwenVl(blueprint, Qwen2VisionTransformerPretrainedModel, (3 * tower.mlp_ratio + 12) * tower.embed_dim)


def qwen2_5_vl(blueprint: Blueprint) -> QwenVl:
    with quiet_import():
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

    tower = blueprint.config.vision_config
    values_per_patch = 3 * tower.intermediate_size + 12 * tower.hidden_size
    return QwenVl(blueprint, Qwen2_5_VisionTransformerPretrainedModel, values_per_patch)


def _layer(text: Blueprint, shape: DecoderShape, index: int) -> DecoderLayer:
    attention = SelfAttention(shape, text.still_table(shape.head_dim), text.dtype)
    rotary = attention.attention.rotary
    attention.attention = GridAttention(shape.num_kv_heads, shape.head_dim, rotary, text.window(index))
    return DecoderLayer(shape, attention, GatedMlp(shape, text.dtype), text.dtype)
