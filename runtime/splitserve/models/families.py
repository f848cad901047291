"""The supported model families, by the architecture that their config.json names."""

import torch
from transformers import PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.layers.weights import allocate
from splitserve.models import bert, deepseek, gemma, gpt2, headless, idefics, llama, mixtures, mllama, qwen_vl, t5
from splitserve.models.blueprint import Blueprint
from splitserve.models.decoder import Decoder, DecoderShape, Family
from splitserve.models.foreign import ForeignDecoder, is_foreign_decoder

FAMILIES: dict[str, Family] = {
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3,
    "GPT2LMHeadModel": gpt2.Gpt2,
    "Idefics3ForConditionalGeneration": idefics.Idefics3,
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "MixtralForCausalLM": mixtures.Mixtral,
    "MllamaForConditionalGeneration": mllama.Mllama,
    "Phi3ForCausalLM": llama.phi3,
    "Qwen2ForCausalLM": llama.qwen2,
    "Qwen2VLForConditionalGeneration": qwen_vl.qwen2_vl,
    "Qwen2_5_VLForConditionalGeneration": qwen_vl.qwen2_5_vl,
    "Qwen3ForCausalLM": llama.qwen3,
    "Qwen3MoeForCausalLM": mixtures.qwen3_moe,
    "T5ForConditionalGeneration": t5.T5,
}
POOLING_FAMILIES = headless.variants_of(FAMILIES) | bert.ENCODERS


def supported_architecture(architectures: list[str] | None) -> str:
    for architecture in architectures or ():
        if architecture in FAMILIES or architecture in POOLING_FAMILIES or is_foreign_decoder(architecture):
            return architecture
    named = ", ".join(architectures) if architectures else "a config.json without `architectures`"
    pooling = f"their ...Model and ...ForSequenceClassification, {', '.join(bert.ENCODERS)}"
    raise StartupError(
        f"{named} is not supported; these are: {', '.join(FAMILIES)}, {pooling}, and most decoders in transformers"
    )


def decoder_shape(config: PreTrainedConfig) -> DecoderShape:
    """Raises `StartupError` if the family cannot serve this model."""
    return outline_model(config, 1, torch.float32, torch.device("cpu")).shape


def build_model(config: PreTrainedConfig, context_length: int, dtype: torch.dtype, device: torch.device) -> Decoder:
    """The model with uninitialised weights."""
    model = outline_model(config, context_length, dtype, device)
    allocate(model, device)
    return model


def outline_model(
    config: PreTrainedConfig,
    context_length: int,
    dtype: torch.dtype,
    device: torch.device,
    family: Family | None = None,
) -> Decoder:
    """The model without memory for its weights, so that layers can be replaced before they take any."""
    family = family or (FAMILIES | POOLING_FAMILIES).get(supported_architecture(config.architectures), ForeignDecoder)
    with torch.device("meta"):
        return family(Blueprint(config, context_length, dtype, device))
