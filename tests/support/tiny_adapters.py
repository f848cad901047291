"""Seeded adapters that the `peft` library writes, and that library as the reference for what they should say."""

import peft
import torch
import transformers

ALL_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _base(model_path):
    has_encoder = transformers.AutoConfig.from_pretrained(model_path).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model_path, dtype=torch.float32)


def write_adapter(model_path, folder, seed=0, **settings):
    """It is strong enough to change nearly every token."""
    model = peft.get_peft_model(_base(model_path), peft.LoraConfig(**{"r": 4, "target_modules": ["v_proj"]} | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.7 * torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def peft_model(model_path, adapter_path):
    base = _base(model_path)
    return (peft.PeftModel.from_pretrained(base, adapter_path, torch_device="cpu") if adapter_path else base).eval()


@torch.inference_mode()
def peft_logits(model_path, adapter_path, prompt, output_ids):
    """Those from which each of `output_ids` is drawn."""
    model = peft_model(model_path, adapter_path)
    if model.config.is_encoder_decoder:
        answer = torch.tensor([[model.config.decoder_start_token_id, *output_ids[:-1]]])
        return model(torch.tensor([prompt]), decoder_input_ids=answer).logits[0]
    return model(torch.tensor([prompt + output_ids[:-1]])).logits[0, -len(output_ids) :]


def is_greedy_by_peft(model_path, adapter_path, prompt, output_ids):
    return peft_logits(model_path, adapter_path, prompt, output_ids).argmax(1).tolist() == output_ids
