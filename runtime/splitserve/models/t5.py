"""T5, in its first form and in that of version 1.1 and Flan: an encoder, a decoder, and biases by distance."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from splitserve.distributed.peers import ALONE, Peers
from splitserve.errors import StartupError
from splitserve.layers.answer_attention import AnswerAttention, PromptAttention
from splitserve.layers.context import StepContext
from splitserve.layers.cuts import INPUTS
from splitserve.layers.division import Division
from splitserve.layers.weights import Embedding, Linear, RMSNorm, StackedLinear
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import DecoderShape
from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.quiet import quiet_import

# From a checkpoint's names to ours, in turn.
RENAMES = (
    (r"^shared\.", "embed_tokens."),
    (r"^(en|de)coder\.block\.0\.layer\.0\.SelfAttention\.relative_attention_bias\.", r"\1coder_bias."),
    (r"^encoder\.block\.(\d+)\.layer\.0\.", r"encoder.\1.self_attn."),
    (r"^encoder\.block\.(\d+)\.layer\.1\.", r"encoder.\1.mlp."),
    (r"^decoder\.block\.(\d+)\.layer\.0\.", r"layers.\1.self_attn."),
    (r"^decoder\.block\.(\d+)\.layer\.1\.", r"layers.\1.cross_attn."),
    (r"^decoder\.block\.(\d+)\.layer\.2\.", r"layers.\1.mlp."),
    (r"\.(SelfAttention|EncDecAttention|DenseReluDense)\.", "."),
    (r"^encoder\.final_layer_norm\.", "encoder_norm."),
    (r"^decoder\.final_layer_norm\.", "norm."),
)
UNUSED = ("coder.embed_tokens.weight", "EncDecAttention.relative_attention_bias.weight")


class DistanceBias(Embedding):
    def __init__(self, blueprint: Blueprint, *, is_bidirectional: bool) -> None:
        with quiet_import(), torch.device("cpu"):  # it takes seconds, which no other family should pay
            from transformers.models.t5.modeling_t5 import T5Attention

        config = blueprint.config
        num_buckets, self.max_distance = config.relative_attention_num_buckets, config.relative_attention_max_distance
        super().__init__(num_buckets, config.num_heads, blueprint.dtype)
        offsets = -torch.arange(-self.max_distance if is_bidirectional else 0, self.max_distance + 1, device="cpu")
        buckets = T5Attention._relative_position_bucket(offsets, is_bidirectional, num_buckets, self.max_distance)
        self._buckets = buckets.to(blueprint.device)

    def divide(self, division: Division) -> None:
        num_heads = self.weight.shape[1]
        division.cut_weight(self, INPUTS, division.heads(num_heads, num_heads)[0].held)

    def table(self) -> Tensor:
        """[how far the key lies behind, head], from 0 or, if it may lie ahead, from minus `max_distance`."""
        return self(self._buckets)


class T5Mlp(nn.Module):
    def __init__(self, shape: DecoderShape, is_gated: bool, dtype: torch.dtype) -> None:
        super().__init__()
        parts = dict.fromkeys(("wi_0", "wi_1") if is_gated else ("wi",), shape.mlp_width)
        self.layer_norm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.inputs = StackedLinear(shape.width, parts, False, dtype)
        self.wo = Linear(shape.mlp_width, shape.width, False, dtype)

    def divide(self, division: Division) -> None:
        division.cut_mlp(self.inputs, self.wo)

    def forward(self, hidden: Tensor, context: StepContext) -> Tensor:
        first, *gated = self.inputs(hidden, context, norm=self.layer_norm).chunk(len(self.inputs.parts), dim=1)
        activated = functional.gelu(first, approximate="tanh").mul_(gated[0]) if gated else first.relu_()
        return self.wo(activated, context, residual=hidden)


class T5Projections(nn.Module):
    """Around an attention. `stacked` names those that read the hidden states."""

    def __init__(self, shape: DecoderShape, stacked: str, dtype: torch.dtype) -> None:
        super().__init__()
        width = shape.num_heads * shape.head_dim
        self.layer_norm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.inputs = StackedLinear(shape.width, dict.fromkeys(stacked, width), False, dtype)
        if stacked == "q":
            self.from_encoder = StackedLinear(shape.width, dict.fromkeys("kv", width), False, dtype)
        self.o = Linear(width, shape.width, False, dtype)
        self._shape = shape

    def divide(self, division: Division) -> None:
        heads, _ = division.heads(self._shape.num_heads, self._shape.num_heads)
        channels = heads.channels(self._shape.head_dim)
        for layer in self.children():
            if isinstance(layer, StackedLinear):
                division.cut_outputs(layer, *[channels] * len(layer.parts))
        division.cut_inputs(self.o, channels)

    def forward(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.inputs(hidden, context, norm=self.layer_norm)


class T5EncoderLayer(nn.Module):
    def __init__(self, shape: DecoderShape, is_gated: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.self_attn, self.mlp = T5Projections(shape, "qkv", dtype), T5Mlp(shape, is_gated, dtype)
        self._heads = 3, -1, shape.head_dim

    def forward(self, hidden: Tensor, lengths: list[int], bias: Tensor, context: StepContext) -> Tensor:
        attended = []
        for qkv in self.self_attn(hidden, context).split(lengths):
            queries, keys, values = qkv.unflatten(1, self._heads).permute(1, 2, 0, 3)[:, None]
            own_bias = bias[None, :, : len(qkv), : len(qkv)]
            outputs = functional.scaled_dot_product_attention(queries, keys, values, own_bias, scale=1)
            attended.append(outputs[0].transpose(0, 1).flatten(1))
        return self.mlp(self.self_attn.o(torch.cat(attended), context, residual=hidden), context)


class T5DecoderLayer(nn.Module):
    def __init__(self, shape: DecoderShape, is_gated: bool, still_table: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.self_attn, self.cross_attn = T5Projections(shape, "qkv", dtype), T5Projections(shape, "q", dtype)
        self.to_answer = AnswerAttention(shape.num_heads, shape.head_dim, still_table)
        self.to_prompt = PromptAttention(shape.num_heads, shape.head_dim)
        self.mlp = T5Mlp(shape, is_gated, dtype)

    def divide(self, division: Division) -> None:
        num_heads = self.to_answer.cache_kind.num_kv_heads
        for layer in (self.to_answer, self.to_prompt):
            division.cut_cache(layer, division.heads(num_heads, num_heads)[1])

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        attended = self.to_answer(self.self_attn(hidden, context), context)
        hidden = self.self_attn.o(attended, context, residual=hidden)
        attended = self.to_prompt(self.cross_attn(hidden, context), context)
        hidden = self.mlp(self.cross_attn.o(attended, context, residual=hidden), context)
        return context.keep_last_tokens(hidden) if last_tokens_only else hidden


class T5(EncoderDecoder):
    def __init__(self, blueprint: Blueprint) -> None:
        config, dtype = blueprint.config, blueprint.dtype
        blueprint.require("feed_forward_proj", "relu", "gated-gelu")
        if dtype == torch.float16:
            raise StartupError("T5's activations overflow float16; use --dtype bfloat16 or float32")
        is_gated, is_first_form = config.is_gated_act, blueprint.setting("scale_decoder_outputs", False)
        sizes = {"mlp_width": config.d_ff, "num_layers": config.num_decoder_layers, "head_dim": config.d_kv}
        shape = DecoderShape.of(blueprint, norm_eps=config.layer_norm_epsilon, tied_head=is_first_form, **sizes)
        table = blueprint.still_table(shape.head_dim)
        layers = [T5DecoderLayer(shape, is_gated, table, dtype) for _ in range(shape.num_layers)]
        super().__init__(shape, layers, dtype)
        self.encoder = nn.ModuleList(T5EncoderLayer(shape, is_gated, dtype) for _ in range(config.num_layers))
        self.encoder_norm = RMSNorm(shape.width, shape.norm_eps, dtype)
        self.encoder_bias = DistanceBias(blueprint, is_bidirectional=True)
        self.decoder_bias = DistanceBias(blueprint, is_bidirectional=False)
        self._start_id = blueprint.setting("decoder_start_token_id", config.pad_token_id)
        self._logit_scale: float = shape.width**-0.5 if is_first_form else 1
        self._own_layers = layers
        self._stages = ALONE

    def own_name(self, stored_name: str) -> str | None:
        if stored_name.endswith(UNUSED):
            return None
        for pattern, ours in RENAMES:
            stored_name = re.sub(pattern, ours, stored_name)
        return stored_name

    def keep_stage(self, stages: Peers) -> None:
        """The first has the whole encoder, since every stage needs its result before it can begin."""
        self._stages, self._own_layers = stages, [layer for layer in self._own_layers if layer.to_prompt.is_here]
        if stages.index:
            del self.encoder[:]
            self.share.lacked.add("encoder")

    def parts_used_apart(self) -> list[nn.Module]:
        return [layer.cross_attn.from_encoder for layer in self._own_layers]

    def encode(
        self, token_ids: Tensor, lengths: Sequence[int], context: StepContext
    ) -> Iterator[tuple[PromptAttention, Tensor]]:
        stages, hidden = self._stages, self.embed_tokens(token_ids)
        hidden = stages.receive(hidden, stages.index - 1) if stages.index else self._read(hidden, lengths, context)
        if stages.index + 1 < stages.size:
            stages.send(hidden, stages.index + 1)
        for each in self._own_layers:
            yield each.to_prompt, each.cross_attn.from_encoder(hidden, context)

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        is_prompt = self._own_layers[0].to_answer.plan_in(context).is_prompt
        start = self.embed_tokens(context.batch.token_ids.new_full((1,), self._start_id))
        context = replace(context, distance_bias=self.decoder_bias.table())
        return super().forward(torch.where(is_prompt[:, None], start, hidden), context, last_tokens_only)

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return super().logits(hidden, context).mul_(self._logit_scale)

    def _read(self, hidden: Tensor, lengths: Sequence[int], context: StepContext) -> Tensor:
        positions, reach = torch.arange(max(lengths), device=hidden.device), self.encoder_bias.max_distance
        bias = self.encoder_bias.table().T[:, (positions[:, None] - positions).clamp_(-reach, reach) + reach]
        for layer in self.encoder:
            hidden = layer(hidden, list(lengths), bias, context)
        return context.kernels.rms_norm(hidden, self.encoder_norm.operand)
