"""Idefics3 and SmolVLM: a Llama that sees an image as square tiles."""

import re

from torch import Tensor

from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import DecoderShape, dense_layers
from splitserve.models.vision import VisionDecoder, vision_tower
from splitserve.protocol.info import VisionInfo
from splitserve.quiet import quiet_import


class Idefics3(VisionDecoder):
    def __init__(self, blueprint: Blueprint) -> None:
        with quiet_import():
            from transformers.models.idefics3 import modeling_idefics3

        config, text, tower = blueprint.config, blueprint.text, blueprint.config.vision_config
        text.require("model_type", "llama")
        bias = text.config.attention_bias
        biases = {"qkv_bias": bias, "output_bias": bias, "mlp_bias": text.config.mlp_bias}
        shape = DecoderShape.of(text, tied_head=config.tie_word_embeddings, windows=None, **biases)
        super().__init__(shape, dense_layers(text, shape), blueprint.dtype)
        self.vision_model = vision_tower(modeling_idefics3.Idefics3VisionTransformer, blueprint)
        self.connector = modeling_idefics3.Idefics3Connector(config).to(blueprint.dtype).requires_grad_(False)
        token_side = tower.patch_size * config.scale_factor
        self.vision = VisionInfo(
            image_token_id=config.image_token_id,
            token_side=token_side,
            patches_per_token=config.scale_factor**2,
            max_picture_tokens=(tower.image_size // token_side) ** 2,
            tile_side=tower.image_size,
        )
        self.values_per_patch = 3 * tower.intermediate_size + 8 * tower.hidden_size

    def own_name(self, stored_name: str) -> str | None:
        return re.sub(r"^(model\.)?(text_model\.)?", "", stored_name)

    def encode(self, pixels: Tensor) -> Tensor:
        return self.connector(self.vision_model(pixels[None]).last_hidden_state)[0]
