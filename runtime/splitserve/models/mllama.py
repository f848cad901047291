"""Mllama, or Llama 3.2 Vision: a Llama with further layers, in which the text attends to the tiles of its images."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.errors import StartupError
from splitserve.layers.context import StepContext
from splitserve.layers.division import Division
from splitserve.layers.weights import Linear, RMSNorm, StackedLinear, uninitialised
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import DecoderLayer, DecoderShape, GatedMlp, self_attention
from splitserve.models.vision import TileDecoder, vision_tower
from splitserve.protocol.info import VisionInfo
from splitserve.protocol.prefixes import BLOCK_TOKENS
from splitserve.quiet import quiet_import

NUM_INPUT_ONLY_IDS = 8  # the image token is one. They have embeddings, but no row in the output layer
IMPOSSIBLE_LOGIT = -1e4  # finite, so that it has a logprob


class CrossAttention(nn.Module):
    def __init__(self, shape: DecoderShape, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.q_proj = Linear(shape.width, shape.num_heads * shape.head_dim, False, dtype)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps, dtype)
        self.o_proj = Linear(shape.num_heads * shape.head_dim, shape.width, False, dtype)
        self._index, self._head_dim, self._num_heads = index, shape.head_dim, (shape.num_heads, shape.num_kv_heads)

    def divide(self, division: Division) -> None:
        heads, _ = division.heads(*self._num_heads)
        division.cut_outputs(self.q_proj, heads.channels(self._head_dim))
        division.cut_inputs(self.o_proj, heads.channels(self._head_dim))

    def forward(self, hidden: Tensor, norm: RMSNorm, context: StepContext) -> Tensor:
        assert context.tiles is not None
        heads = self.q_proj(hidden, context, norm=norm).view(-1, self._head_dim)
        queries = context.kernels.rms_norm(heads, self.q_norm.operand).view(len(hidden), -1, self._head_dim)
        return self.o_proj(context.tiles.attend(queries, context.tiles.caches[self._index]).flatten(1), context)


class CrossLayer(nn.Module):
    """It adds nothing to a request that has no image."""

    def __init__(self, shape: DecoderShape, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.cross_attn = CrossAttention(shape, index, dtype)
        self.cross_attn_attn_gate = uninitialised(1, dtype=dtype)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.mlp = GatedMlp(shape, dtype)
        self.cross_attn_mlp_gate = uninitialised(1, dtype=dtype)

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        assert context.tiles is not None
        hidden.addcmul_(self.cross_attn(hidden, self.input_layernorm, context), self.cross_attn_attn_gate.tanh())
        inner = self.mlp.gate_up_proj(hidden, context, norm=self.post_attention_layernorm, gated=True)
        outputs = self.mlp.down_proj(inner, context).masked_fill_(context.tiles.is_before_pictures, 0)
        hidden.addcmul_(outputs, self.cross_attn_mlp_gate.tanh())
        return context.keep_last_tokens(hidden) if last_tokens_only else hidden


class PatchProjection(nn.Module):
    """Makes a layer's keys and values. It runs between steps, so it must not be offloaded with that layer."""

    def __init__(self, shape: DecoderShape, dtype: torch.dtype) -> None:
        super().__init__()
        parts = dict.fromkeys(("k_proj", "v_proj"), shape.num_kv_heads * shape.head_dim)
        self.kv_proj = StackedLinear(shape.width, parts, False, dtype)
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps, dtype)
        self._head_dim, self._num_heads = shape.head_dim, (shape.num_heads, shape.num_kv_heads)

    def divide(self, division: Division) -> None:
        _, kv_heads = division.heads(*self._num_heads)
        division.cut_outputs(self.kv_proj, *[kv_heads.channels(self._head_dim)] * 2)

    def forward(self, patches: Tensor, context: StepContext) -> Tensor:
        pairs = self.kv_proj(patches, context).view(len(patches), 2, -1, self._head_dim)
        pairs[:, 0] = self.k_norm(pairs[:, 0])
        return pairs


class Mllama(TileDecoder):
    def __init__(self, blueprint: Blueprint) -> None:
        with quiet_import():
            from transformers.models.mllama.modeling_mllama import MllamaVisionModel

        text, tower, dtype = blueprint.text, blueprint.config.vision_config, blueprint.dtype
        text.require("hidden_act", "silu")
        text.require("tie_word_embeddings", False)
        crossing = tuple(sorted(set(text.config.cross_attention_layers) & set(range(text.config.num_hidden_layers))))
        vocab_size, max_tiles = text.config.vocab_size, tower.max_num_tiles
        shape = DecoderShape.of(text, vocab_size=vocab_size + NUM_INPUT_ONLY_IDS, windows=None, variant=crossing)
        if not 0 < max_tiles * len(crossing) <= shape.num_layers - len(crossing):
            raise StartupError(
                f"cross_attention_layers names {len(crossing)} of {shape.num_layers} layers; there must be one, and "
                f"for each {max_tiles} of self-attention, whose pages hold an image's {max_tiles} tiles"
            )
        layers = [
            CrossLayer(shape, crossing.index(layer), dtype)
            if layer in crossing
            else DecoderLayer(shape, self_attention(text, shape, layer), GatedMlp(shape, dtype), dtype)
            for layer in range(shape.num_layers)
        ]
        super().__init__(shape, layers, dtype)
        self.lm_head = Linear(shape.width, vocab_size, False, dtype)
        self.patch_projections = nn.ModuleDict({str(layer): PatchProjection(shape, dtype) for layer in crossing})
        self.vision_model = vision_tower(MllamaVisionModel, blueprint)
        self.multi_modal_projector = nn.Linear(tower.vision_output_dim, shape.width, dtype=dtype).requires_grad_(False)
        self.tile_patches = (tower.image_size // tower.patch_size) ** 2 + 1
        self.vision = VisionInfo(
            image_token_id=blueprint.config.image_token_id,
            token_side=tower.image_size,
            patches_per_token=max_tiles,
            max_picture_tokens=-(-self.tile_patches // BLOCK_TOKENS) * BLOCK_TOKENS,
            max_tiles=max_tiles,
        )
        if len(tower.supported_aspect_ratios) != len(self.vision.tile_grids):
            raise StartupError(f"supported_aspect_ratios must have each grid of up to {max_tiles} tiles")
        # The tower keeps every layer's result, and makes a mask of all patches by all.
        held = (tower.num_hidden_layers + tower.num_global_layers + 8) * tower.hidden_size + 2 * tower.vision_output_dim
        self.values_per_patch = held + 3 * tower.intermediate_size + 2 * max_tiles * self.tile_patches

    def own_name(self, stored_name: str) -> str | None:
        name = re.sub(r"^(model\.|language_model\.)+", "", stored_name)
        return re.sub(r"^layers\.(\d+)\.cross_attn\.(?=[kv]_)", r"patch_projections.\1.", name)

    def encode(self, pixels: Tensor) -> Tensor:
        """The tower always takes the most tiles, of which the last are blank."""
        side, max_tiles, device = self.vision.token_side, self.vision.max_tiles, pixels.device
        grid = pixels.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 0, 2, 4)
        tiles = pixels.new_zeros(max_tiles, *grid.shape[2:])
        num_tiles = grid.shape[0] * grid.shape[1]
        tiles[:num_tiles] = grid.flatten(0, 1)
        grid_id = torch.full((1, 1), self.vision.tile_grids.index((grid.shape[0], grid.shape[1])) + 1, device=device)
        is_filled = (torch.arange(max_tiles, device=device) < num_tiles).long()
        patches = self.vision_model(tiles[None, None], grid_id, is_filled[None, None]).last_hidden_state[0, 0]
        embeddings = self.multi_modal_projector(patches).transpose(0, 1)
        return functional.pad(embeddings, (0, 0, 0, 0, 0, self.vision.max_picture_tokens - self.tile_patches))

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return functional.pad(super().logits(hidden, context), (0, NUM_INPUT_ONLY_IDS), value=IMPOSSIBLE_LOGIT)
