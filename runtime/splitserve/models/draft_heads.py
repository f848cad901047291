"""Draft models that read the target's hidden states: EAGLE, EAGLE-3 and DeepSeek's next-token layer.

Each turns the *state* at a position and the token after it into the state at the next position. The first state of a
run comes from the target's hidden states, its *features*, and each later one from the head itself.
"""

import copy
import dataclasses
import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from splitserve.errors import StartupError
from splitserve.layers.context import StepContext
from splitserve.layers.weights import Embedding, Linear, RMSNorm, StackedLinear
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderLayer, DecoderShape, GatedMlp, dense_layers, self_attention
from splitserve.models.deepseek import deepseek_v3


class DraftHead(Decoder):
    """It has the target's embedding and output layer, unless it is given its own."""

    def __init__(self, shape: DecoderShape, layers: Iterable[nn.Module], dtype: torch.dtype, target: DecoderShape):
        super().__init__(dataclasses.replace(shape, tied_head=False), layers, dtype)
        self.tapped_layers: Sequence[int] = (target.num_layers,)  # its features are what enters these
        self.token_map: Tensor | None = None  # the target's id for each of its logits, if they are fewer
        for name in ("embed_tokens", "lm_head"):
            self.set_submodule(name, nn.Identity())

    def borrow_from(self, target: Decoder) -> None:
        """Once its own weights are loaded."""
        self._target_norm = target.norm
        for name in ("embed_tokens", "lm_head"):
            if isinstance(self.get_submodule(name), nn.Identity):
                self.set_submodule(name, target.get_submodule(name))

    def first_states(self, features: Tensor, context: StepContext) -> Tensor:
        norm = self._target_norm
        return _normed(features, norm, context) if isinstance(norm, RMSNorm) else norm(features)

    def next_states(self, token_ids: Tensor, states: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        """`states` is [token, channel], and may be overwritten."""
        raise NotImplementedError

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(hidden, context)


class Eagle(DraftHead):
    def __init__(self, blueprint: Blueprint, target: DecoderShape) -> None:
        shape = _shape_of(blueprint)
        _check_width(shape.width, target)
        super().__init__(shape, dense_layers(blueprint, shape), blueprint.dtype, target)
        self.fc = Linear(2 * shape.width, shape.width, True, blueprint.dtype)
        self.layers[0].register_module("input_layernorm", None)
        self.norm = nn.Identity()

    def own_name(self, stored_name: str) -> str | None:
        name = stored_name.removeprefix("model.")
        return None if name.startswith(("embed_tokens.", "lm_head.", "norm.", "layers.0.input_layernorm.")) else name

    def next_states(self, token_ids: Tensor, states: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        joined = self.fc(torch.cat([self.embed_tokens(token_ids), states], dim=1), context)
        return self(joined, context, last_tokens_only)


class FusingLayer(DecoderLayer):
    """EAGLE-3's first layer, whose attention reads a token's embedding beside the state."""

    def __init__(self, blueprint: Blueprint, shape: DecoderShape) -> None:
        dtype, attention = blueprint.dtype, self_attention(blueprint, shape, 0)
        attention.qkv_proj = StackedLinear(2 * shape.width, attention.qkv_proj.parts, shape.qkv_bias, dtype)
        super().__init__(shape, attention, GatedMlp(shape, dtype), dtype)
        self.hidden_norm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self._parts = attention.qkv_proj, attention.attention, attention.o_proj
        self._norms_residual = blueprint.setting("norm_before_residual", False)

    def fuse(self, embeddings: Tensor, states: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        qkv_proj, attention, o_proj = self._parts
        both = _normed(embeddings, self.input_layernorm, context), _normed(states, self.hidden_norm, context)
        attended = attention(qkv_proj(torch.cat(both, dim=1), context), context, last_tokens_only)
        kept = both[1] if self._norms_residual else states
        hidden = o_proj(attended, context, residual=context.keep_last_tokens(kept) if last_tokens_only else kept)
        return self.mlp(hidden, self.post_attention_layernorm, context)


class Eagle3(DraftHead):
    def __init__(self, blueprint: Blueprint, target: DecoderShape) -> None:
        shape, setting, dtype = _shape_of(blueprint), blueprint.setting, blueprint.dtype
        _check_width(setting("target_hidden_size", shape.width), target)
        super().__init__(shape, [FusingLayer(blueprint, shape), *dense_layers(blueprint, shape)[1:]], dtype, target)
        self.tapped_layers = _tapped_layers(blueprint, target)
        num_features, eps = len(self.tapped_layers), shape.norm_eps
        self.fc = Linear(num_features * target.width, shape.width, setting("bias", False), dtype)
        self.input_norm = RMSNorm(num_features * target.width, eps, dtype) if setting("norm_before_fc") else None
        self.fc_norm = nn.ModuleList(
            RMSNorm(target.width, eps, dtype) for _ in self.tapped_layers if setting("fc_norm")
        )
        self._norms_output = setting("norm_output", False)
        self._borrowed = ["t2d"]
        if shape.width == target.width:
            self._borrowed.append("embed_tokens")
        else:
            self.embed_tokens = Embedding(shape.vocab_size, shape.width, dtype)
        num_logits = setting("draft_vocab_size")
        if num_logits is not None and not (shape.tied_head and num_logits == shape.vocab_size):
            self.lm_head = Linear(shape.width, num_logits, False, dtype)
        else:
            _check_width(shape.width, target)
            self._borrowed.append("lm_head")

    def own_name(self, stored_name: str) -> str | None:
        name = re.sub(r"^midlayer\.", "layers.0.", stored_name.removeprefix("model."))
        is_unused = name.partition(".")[0] in self._borrowed or re.match(r"layers\.[1-9]\d*\.hidden_norm\.", name)
        return None if is_unused else name

    def first_states(self, features: Tensor, context: StepContext) -> Tensor:
        if self.input_norm is not None:
            features = _normed(features, self.input_norm, context)
        if self.fc_norm:
            parts = zip(features.chunk(len(self.fc_norm), dim=1), self.fc_norm, strict=True)
            features = torch.cat([_normed(part.contiguous(), norm, context) for part, norm in parts], dim=1)
        return self.fc(features, context)

    def next_states(self, token_ids: Tensor, states: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        first, *others = self.layers
        assert isinstance(first, FusingLayer)
        states = first.fuse(self.embed_tokens(token_ids), states, context, last_tokens_only and not others)
        for layer in others:
            states = layer(states, context, last_tokens_only and layer is others[-1])
        return _normed(states, self.norm, context) if self._norms_output else states

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(hidden, context, norm=None if self._norms_output else self.norm)


class NextTokenLayer(DraftHead):
    """It follows the last layer in DeepSeek-V3's checkpoint, or is the only one in a checkpoint of its own."""

    def __init__(self, blueprint: Blueprint, target: DecoderShape) -> None:
        config, dtype = copy.copy(blueprint.config), blueprint.dtype
        self._prefix = f"layers.{0 if config.num_hidden_layers == 1 else config.num_hidden_layers}."
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        alone = deepseek_v3(dataclasses.replace(blueprint, config=config))
        _check_width(width := alone.shape.width, target)
        super().__init__(alone.shape, alone.layers, dtype, target)
        self.enorm, self.hnorm = (RMSNorm(width, alone.shape.norm_eps, dtype) for _ in range(2))
        self.eh_proj = Linear(2 * width, width, False, dtype)

    def own_name(self, stored_name: str) -> str | None:
        before, _, name = stored_name.removeprefix("model.").partition(self._prefix)
        if before or name.startswith(("embed_tokens.", "shared_head.head.")):
            return None
        is_outside = name.startswith(("enorm.", "hnorm.", "eh_proj.", "shared_head."))
        return name.removeprefix("shared_head.") if is_outside else f"layers.0.{name}"

    def next_states(self, token_ids: Tensor, states: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        both = _normed(self.embed_tokens(token_ids), self.enorm, context), _normed(states, self.hnorm, context)
        hidden = self(self.eh_proj(torch.cat(both, dim=1), context), context, last_tokens_only)
        return _normed(hidden, self.norm, context)


def _normed(inputs: Tensor, norm: nn.Module, context: StepContext) -> Tensor:
    assert isinstance(norm, RMSNorm)
    return context.kernels.rms_norm(inputs, norm.operand)


def _shape_of(blueprint: Blueprint) -> DecoderShape:
    has_bias = blueprint.setting("attention_bias", False)
    qkv_bias = has_bias or blueprint.setting("qkv_bias", blueprint.config.model_type == "qwen2")
    return DecoderShape.of(blueprint, qkv_bias=qkv_bias, output_bias=has_bias, windows=None)


def _check_width(width: int, target: DecoderShape) -> None:
    if width != target.width:
        raise StartupError(f"it is made for hidden states of width {width}, and the model's have {target.width}")


def _tapped_layers(blueprint: Blueprint, target: DecoderShape) -> list[int]:
    count = target.num_layers
    outputs = blueprint.setting("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
    layers = sorted([2, count // 2, count - 3] if outputs is None else [layer + 1 for layer in outputs])
    num_features = blueprint.setting("num_aux_hidden_states", len(layers))
    if not (len(set(layers)) == len(layers) == num_features > 0 and 0 <= layers[0] <= layers[-1] <= count):
        raise StartupError(
            f"it reads {num_features} different layers, and those would be the inputs of {layers} "
            f"of the model's {count} layers"
        )
    return layers
