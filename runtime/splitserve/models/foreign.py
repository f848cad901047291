"""Any other decoder: transformers' own modules, which reach our paged cache through its attention interface.

A step's tokens pass for one sequence, with their real positions. That is right only if tokens meet nowhere but in
attention, and if attention does nothing that our kernels lack. Both are checked here.
"""

import copy
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as BodyOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext
from splitserve.layers.pooling import NoHead
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape
from splitserve.quiet import quiet_import
from splitserve_kernels.operands import Rotary, Scoring

IMPLEMENTATION = "splitserve"
KNOWN_SETTINGS = {"scaling", "softcap", "sliding_window", "position_ids"}
UNUSED_NAMES = (r"\.(attention|attn)\.(masked_)?bias$",)  # causal masks, in older checkpoints
NUM_CHECKED_TOKENS = 12
MAX_CHECKED_ERROR = 0.1

# From a module, its queries, keys and values as [1, head, token, channel], and its settings, to [token, queries].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def is_foreign_decoder(architecture: str) -> bool:
    return architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, attend: Attend, **settings: Any
) -> tuple[Tensor, None]:
    outputs = attend(module, query, key, value, settings | {"attention_mask": attention_mask})
    return outputs.view(1, query.shape[2], query.shape[1], -1), None


class NoBody(nn.Module):
    """Leaves of a model its head, with whatever that does to the logits."""

    @property
    def decoder(self) -> "NoBody":
        """Some heads call this part of their body."""
        return self

    def forward(self, *arguments: Any, inputs_embeds: Tensor, **options: Any) -> BodyOutput:
        return BodyOutput(last_hidden_state=inputs_embeds)


class ForeignDecoder(Decoder):
    replays_graphs = False

    def __init__(self, blueprint: Blueprint) -> None:
        nn.Module.__init__(self)
        self._name = blueprint.config.architectures[0] if blueprint.config.architectures else "this model"
        try:
            self._build(blueprint)
        except StartupError as error:
            raise self._refusal(str(error)) from None
        except Exception as error:  # the code of hundreds of models, which share no kind of error
            raise self._refusal(" ".join(repr(error).split())[:300]) from None

    def own_name(self, stored_name: str) -> str | None:
        for renaming in self._renamings:
            stored_name, _ = renaming.rename_source_key(stored_name)
        name = self._own_names.get(stored_name) or self._own_names.get(f"{self.body.base_model_prefix}.{stored_name}")
        if name is None:
            return None if any(re.search(pattern, stored_name) for pattern in self._unused) else stored_name
        return None if name.startswith("lm_head.") and isinstance(self.lm_head, NoHead) else name

    def forward(self, hidden: Tensor, context: StepContext, last_tokens_only: bool) -> Tensor:
        def attend(module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, settings: object) -> Tensor:
            qkv = torch.cat([each[0].transpose(0, 1) for each in (queries, keys, values)], dim=1).to(hidden.dtype)
            return self._attention_of[module](qkv.contiguous().flatten(1), context, False)

        outputs = self._run(hidden, context.batch.positions, attend)
        return context.keep_last_tokens(outputs) if last_tokens_only else outputs

    def logits(self, hidden: Tensor, context: StepContext) -> Tensor:
        return self.lm_head(hidden, context) if isinstance(self.lm_head, NoHead) else self._logits(hidden)

    @torch.inference_mode()
    def check_loaded(self) -> None:
        """A token at a time through the interface, a prompt must come out as it does whole from transformers alone."""
        positions = torch.arange(NUM_CHECKED_TOKENS, device=self.embed_tokens.weight.device)
        token_ids = (positions + 1) * (self.shape.vocab_size // (NUM_CHECKED_TOKENS + 1))
        embeddings = self.embed_tokens(token_ids)
        seen: dict[nn.Module, Tensor] = {}

        def attend(module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, settings: object) -> Tensor:
            layer, new = self._attention_of[module], torch.stack([keys, values]).float()
            seen[module] = torch.cat([seen[module], new], dim=3) if module in seen else new
            keys, values = seen[module][:, 0, :, -layer.cache_kind.window :]
            (scale, cap), head_dim = layer.rotary.scoring, queries.shape[3]
            scores = queries.float().reshape(len(keys), -1, head_dim) @ keys.mT * (scale or head_dim**-0.5)
            scores = scores if cap is None else cap * (scores / cap).tanh()
            return (scores.softmax(2) @ values).to(embeddings.dtype)

        steps = zip(embeddings[:, None], positions[:, None], strict=True)
        apart = torch.cat([self._run(*step, attend) for step in steps])
        self.body.config._attn_implementation = "eager"
        whole = self.body(input_ids=token_ids[None], use_cache=False).last_hidden_state[0].float()
        self.body.config._attn_implementation = IMPLEMENTATION
        if not (apart - whole).norm() <= MAX_CHECKED_ERROR * whole.norm():
            raise self._refusal(
                "it answers otherwise a token at a time, as when tokens affect each other outside of attention"
            )

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._head(inputs_embeds=hidden[None], use_cache=False).logits[0].contiguous()

    def _run(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[None].long()}
        return self.body(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self._name} is not one of our families, and cannot run through transformers: {reason}")

    def _build(self, blueprint: Blueprint) -> None:
        with quiet_import(), torch.device("cpu"):  # it takes seconds, which no other family should pay
            from transformers import AttentionInterface
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightRenaming

        AttentionInterface.register(IMPLEMENTATION, _attention)
        config = copy.deepcopy(blueprint.config)
        whole = AutoModelForCausalLM.from_config(
            config, dtype=blueprint.dtype, attn_implementation="eager", trust_remote_code=False
        )
        _check_plain(whole, blueprint)
        whole.eval().requires_grad_(False).config._attn_implementation = IMPLEMENTATION
        stored_names = {parameter: name for name, parameter in reversed(list(whole.named_parameters()))}
        self._renamings = [each for each in get_model_conversion_mapping(whole) if isinstance(each, WeightRenaming)]
        self._unused = [*UNUSED_NAMES, *(whole._keys_to_ignore_on_load_unexpected or ())]
        self.body = whole.base_model
        self.embed_tokens, self.lm_head = whole.get_input_embeddings(), whole.get_output_embeddings()
        self.norm = nn.Identity()  # the body ends with it
        self.shape = DecoderShape.of(blueprint, variant=self._name)
        self.layers = next(each for each in self.body.modules() if isinstance(each, nn.ModuleList))
        self._own_names = {stored_names.pop(parameter): name for name, parameter in self.named_parameters()}
        if stored_names:
            raise StartupError(f"its head has {min(stored_names.values())}")
        self._attention_of = self._find_attention(blueprint)
        self.attention = nn.ModuleList(self._attention_of.values())
        for module in self.body.modules():
            if buffers := dict(module.named_buffers(recurse=False)):  # such as the frequencies of RoPE
                for name, buffer in buffers.items():
                    module.register_buffer(name, torch.empty_like(buffer, device="cpu"), persistent=False)
                with torch.device("cpu"):
                    whole._init_weights(module)
                for name in buffers:
                    setattr(module, name, module.get_buffer(name).to(blueprint.device))
        setattr(whole, whole.base_model_prefix, NoBody())
        self._head = whole.forward
        self._logits(torch.empty(1, self.shape.width, dtype=blueprint.dtype))  # so that it fails now, if at all

    def _find_attention(self, blueprint: Blueprint) -> dict[nn.Module, Attention]:
        """By a forward pass without values."""
        found: dict[nn.Module, Attention] = {}

        def attend(
            module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, settings: dict[str, Any]
        ) -> Tensor:
            if others := [name for name in settings.keys() - KNOWN_SETTINGS if isinstance(settings[name], Tensor)]:
                raise StartupError(f"its attention takes {min(others)}")
            if module in found or keys.shape != values.shape or not getattr(module, "is_causal", True):
                raise StartupError("its attention is not one causal product over keys and values of one size")
            window = _window(blueprint, len(found), settings.get("sliding_window") or 0)
            scoring = Scoring(settings.get("scaling"), settings.get("softcap"))
            _, num_kv_heads, _, head_dim = keys.shape
            rotary = Rotary(blueprint.still_table(head_dim), scoring=scoring)
            found[module] = Attention(num_kv_heads, head_dim, rotary, window)
            return torch.empty_like(queries, dtype=blueprint.dtype).contiguous()

        self._run(torch.empty(2, self.shape.width, dtype=blueprint.dtype), torch.arange(2), attend)
        if len(found) != self.shape.num_layers:
            raise StartupError(f"only {len(found)} of its {self.shape.num_layers} layers use the attention interface")
        return found


def _window(blueprint: Blueprint, layer: int, told: int) -> int:
    """In transformers it is the mask that decides, and we get none. So the two other sources must agree."""
    has_windows = hasattr(type(blueprint.config), "sliding_window")
    configured = replace(blueprint, context_length=sys.maxsize).window(layer) if has_windows else 0
    if configured != told:
        raise StartupError(f"config.json gives layer {layer} a window of {configured}, and its code of {told}")
    return blueprint.window(layer) if told else 0


def _check_plain(whole: Any, blueprint: Blueprint) -> None:
    if not whole._supports_attention_backend or getattr(whole, "_is_stateful", False):
        raise StartupError("it does not keep all its state behind transformers' attention interface")
    for name, parameter in whole.named_parameters():
        if parameter.dim() > 2:
            raise StartupError(f"{name} belongs to a convolution or to experts")
    if stored := whole.state_dict().keys() & dict(whole.named_buffers()).keys():
        raise StartupError(f"{min(stored)} is stored, but is no parameter")
    rope = blueprint.setting("rope_parameters", {})  # one set, or one for each type of layer
    if {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)} & {"dynamic", "longrope"}:
        raise StartupError("its RoPE changes with the length of a sequence")
    for layer in range(blueprint.config.num_hidden_layers):
        blueprint.window(layer)
