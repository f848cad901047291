"""Tiny seeded checkpoints that embed or classify, with transformers and plain torch as their reference."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors

from tiny_models import VOCAB_SIZE, tiny_tokenizer

WIDTH = 32
MAX_TOKENS = 96  # of an encoder
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
ROBERTA = {"intermediate_size": 48, "max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1}
SETTINGS = {
    "bert": {"intermediate_size": 48, "max_position_embeddings": MAX_TOKENS},
    "distilbert": {"hidden_dim": 48, "max_position_embeddings": MAX_TOKENS},
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "gpt2": {"n_positions": 256, "bos_token_id": 1, "eos_token_id": 2},
}
FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def write_pooler(folder, architecture, seed=0, **overrides):
    """Returns transformers' model. Its tokenizer frames texts as BERT's does."""
    model_class = getattr(transformers, architecture)
    settings = SIZES | SETTINGS.get(model_class.config_class.model_type, DECODER) | overrides
    config = model_class.config_class(**settings, attn_implementation="eager")  # SDPA would ignore a cap on the scores
    model = model_class(config).eval().requires_grad_(False)
    generator = torch.manual_seed(seed)  # also for the layers that a test adds
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(1 + 0.2 * noise if is_gain else 1.5 * noise * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    framing_tokenizer().save_pretrained(folder)
    return model


def framing_tokenizer():
    backend = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    backend.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    )


def write_modules(folder, flags, *later):
    """The files of sentence-transformers. Each of `later` is a torch `Linear`, which gets a tanh, or a class's name."""
    files = {"1_Pooling/config.json": {f"pooling_mode_{flag}": flag in flags for flag in FLAGS}}
    kinds = ["Transformer", "Pooling", *(each if isinstance(each, str) else "Dense" for each in later)]
    files["modules.json"] = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    for index, layer in enumerate(later, start=2):
        if not isinstance(layer, str):
            (Path(folder) / f"{index}_Dense").mkdir()
            weights = {f"linear.{name}": tensor for name, tensor in layer.state_dict().items()}
            save_file(weights, Path(folder) / f"{index}_Dense/model.safetensors")
            files[f"{index}_Dense/config.json"] = {
                "in_features": layer.in_features,
                "out_features": layer.out_features,
                "activation_function": "torch.nn.modules.activation.Tanh",
            }
    for name, content in files.items():
        (Path(folder) / name).parent.mkdir(exist_ok=True)
        (Path(folder) / name).write_text(json.dumps(content))


def hidden_states(model, token_ids):
    return model.base_model(torch.tensor([token_ids])).last_hidden_state[0]


def unit(vector):
    return vector / vector.norm()
