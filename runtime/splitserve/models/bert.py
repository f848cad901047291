"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT: encoders, which see a prompt whole and cache nothing."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.layers.bidirectional import BidirectionalAttention
from splitserve.layers.context import StepContext
from splitserve.layers.division import Division
from splitserve.layers.pooling import Dense
from splitserve.layers.weights import Embedding, LayerNorm, Linear, StackedLinear
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape, Family
from splitserve.models.headless import drop_head

ROBERTA_TYPES = ("roberta", "xlm-roberta")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), partial(functional.gelu, approximate="tanh")),
    "relu": functional.relu,
}
# Patterns in checkpoints' names, and ours for them. They apply in this order.
NAMES = {
    r"^(bert|roberta|distilbert)\.": "",
    r"^(encoder|transformer)\.layer\.": "layers.",
    r"^embeddings\.word_embeddings": "embed_tokens",
    r"^embeddings\.LayerNorm": "embeddings_norm",
    r"^embeddings\.": "",
    r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_lin)": r"\1_proj",
    r"attention\.(output\.dense|out_lin)": "o_proj",
    r"attention\.output\.LayerNorm|sa_layer_norm": "attention_norm",
    r"intermediate\.dense|ffn\.lin1": "up_proj",
    r"output\.dense|ffn\.lin2": "down_proj",
    r"output\.LayerNorm|output_layer_norm": "mlp_norm",
    r"^(pooler\.dense|classifier\.dense|pre_classifier)": "score.0",
    r"^classifier(\.out_proj)?": "score.2",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
UNUSED = ("cls.", "lm_head.", "vocab_", "position_ids", "token_type_ids")  # the heads of pre-training, and constants


class EncoderLayer(nn.Module):
    def __init__(self, shape: DecoderShape, activation: str, dtype: torch.dtype) -> None:
        super().__init__()
        width = shape.width
        self.qkv_proj = StackedLinear(width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), True, dtype)
        self.o_proj = Linear(width, width, True, dtype)
        self.attention_norm = LayerNorm(width, shape.norm_eps, dtype)
        self.up_proj = Linear(width, shape.mlp_width, True, dtype)
        self.down_proj = Linear(shape.mlp_width, width, True, dtype)
        self.mlp_norm = LayerNorm(width, shape.norm_eps, dtype)
        self._activate, self._num_heads = ACTIVATIONS[activation], shape.num_heads

    def divide(self, division: Division) -> None:
        heads, _ = division.heads(self._num_heads, self._num_heads)
        division.cut_attention(self.qkv_proj, self.o_proj, heads, heads)
        division.cut_mlp(self.up_proj, self.down_proj)
        self._num_heads = len(heads.held)

    def forward(self, hidden: Tensor, context: StepContext, attention: BidirectionalAttention) -> Tensor:
        attended = attention(self.qkv_proj(hidden, context), self._num_heads)
        hidden = self.attention_norm(self.o_proj(attended, context, residual=hidden))
        return self.mlp_norm(self.down_proj(self._activate(self.up_proj(hidden, context)), context, residual=hidden))


class Encoder(Decoder):
    """To the loader it is a decoder without a head. A runner calls `encode`, and not `forward`."""

    def __init__(self, blueprint: Blueprint, *, classifies: bool) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        is_distilled, is_roberta = config.model_type == "distilbert", config.model_type in ROBERTA_TYPES
        activation_setting = "activation" if is_distilled else "hidden_act"
        blueprint.require(activation_setting, *ACTIVATIONS)
        blueprint.require("position_embedding_type", "absolute")
        blueprint.require("is_decoder", False)
        if blueprint.context_length > (limit := config.max_position_embeddings - first_position(config)):
            raise StartupError(f"the model has learnt {limit} positions, and no --context-length adds more")
        shape = DecoderShape.of(
            blueprint,
            mlp_width=config.hidden_dim if is_distilled else config.intermediate_size,
            norm_eps=1e-12 if is_distilled else config.layer_norm_eps,
            tied_head=False,
            variant=(activation := blueprint.setting(activation_setting), first_position(config)),
        )
        super().__init__(shape, (EncoderLayer(shape, activation, dtype) for _ in range(shape.num_layers)), dtype)
        drop_head(self)
        self.norm = nn.Identity()  # each layer ends with one
        self.position_embeddings = Embedding(config.max_position_embeddings, shape.width, dtype)
        self.token_type_embeddings = None if is_distilled else Embedding(config.type_vocab_size, shape.width, dtype)
        self.embeddings_norm = LayerNorm(shape.width, shape.norm_eps, dtype)
        self._classifies = classifies
        self._tells_segments = not (is_distilled or is_roberta) and config.type_vocab_size > 1
        self._pad_token_id: int | None = config.pad_token_id if is_roberta else None
        if classifies:
            self.score = nn.Sequential(
                Dense(shape.width, shape.width, True, dtype),
                nn.ReLU() if is_distilled else nn.Tanh(),
                Dense(shape.width, blueprint.setting("num_labels"), True, dtype),
            )

    def own_name(self, stored_name: str) -> str | None:
        name = stored_name
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        is_unused = name.startswith(UNUSED) or (name.startswith("score.") and not self._classifies)
        is_spare_pooler = "pooler." in stored_name and self._pad_token_id is not None  # RoBERTa's classifier skips it
        return None if is_unused or is_spare_pooler else name

    def encode(self, segments: Tensor, context: StepContext) -> Tensor:
        """[token, channel]. `segments` is 1 for the tokens of a pair's second text, and 0 for all others."""
        hidden = self.embed_tokens(context.batch.token_ids)
        if self.token_type_embeddings is not None:
            hidden += self.token_type_embeddings(segments * self._tells_segments)
        hidden = self.embeddings_norm(hidden + self.position_embeddings(self._positions(context)))
        attention = BidirectionalAttention(context.batch)
        for layer in self.layers:
            hidden = layer(hidden, context, attention)
        return hidden

    def _positions(self, context: StepContext) -> Tensor:
        """RoBERTa counts from after its padding token's id, and skips that token even within a text."""
        positions = context.batch.positions
        if self._pad_token_id is None:
            return positions
        counts = (context.batch.token_ids != self._pad_token_id).long()
        totals, first_tokens = counts.cumsum(0), torch.arange(len(counts), device=counts.device) - positions
        return (totals - (totals - counts)[first_tokens]) * counts + self._pad_token_id


def first_position(config: PreTrainedConfig) -> int:
    """The learnt positions before it belong to no token."""
    return int(config.pad_token_id) + 1 if config.model_type in ROBERTA_TYPES else 0


ENCODERS: dict[str, Family] = {
    stem + suffix: partial(Encoder, classifies=suffix == "ForSequenceClassification")
    for stem in ("Bert", "DistilBert", "Roberta", "XLMRoberta")
    for suffix in ("Model", "ForMaskedLM", "ForSequenceClassification")
}
