"""Tiny seeded checkpoints, and transformers as the reference for what they should say."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 512
EOS_ID = 2

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

FAMILIES = {
    "llama": (transformers.LlamaConfig, {}),
    "qwen2": (transformers.Qwen2Config, {"tie_word_embeddings": True}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 32}),
}


def write_tiny_model(folder, family="llama", seed=0, **overrides):
    """Weights are large enough that attention, position, norms and biases all change the output.

    `family` may also be a config class.
    """
    config_class, family_settings = FAMILIES.get(family, (family, {}))
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
    }
    model = transformers.AutoModelForCausalLM.from_config(config_class(**settings | family_settings | overrides))
    return write_seeded(model, folder, seed)


def write_seeded(model, folder, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name or "ln_" in name:
                parameter.copy_(1 + 0.2 * noise)
            else:
                parameter.copy_(1.5 * noise * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def tiny_tokenizer():
    """Byte-level BPE in which every id below VOCAB_SIZE is a token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((f"{first} {first}{second}" for first in syllables for second in syllables), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


@functools.cache
def reference_model(model_path):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}  # SDPA would ignore a cap on the scores
    return transformers.AutoModelForCausalLM.from_pretrained(model_path, **settings).eval()


def reference_greedy(model_path, prompt_ids, num_tokens):
    """transformers' greedy continuation in float32, with EOS ignored."""
    prompt = torch.tensor([list(prompt_ids)])
    token_ids = reference_model(str(model_path)).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=num_tokens, do_sample=False, eos_token_id=None
    )
    return token_ids[0, len(prompt_ids) :].tolist()


def reference_choices(model_path, prompt_ids, answer_ids):
    """What transformers would choose at each place of the answer. That is the answer only if it is the greedy one.

    It takes one pass, where `reference_greedy` takes one for each token.
    """
    with torch.inference_mode():
        logits = reference_model(str(model_path))(torch.tensor([[*prompt_ids, *answer_ids[:-1]]])).logits
    return logits[0, len(prompt_ids) - 1 :].argmax(1).tolist()


def distinct_ids(length, start=0):
    """A prompt of ordinary tokens. Prompts with different `start`s share no prefix."""
    return [3 + (start + 37 * index + index * index // 7) % (VOCAB_SIZE - 3) for index in range(length)]
