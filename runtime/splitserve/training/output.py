"""Writes a head in the layout of published EAGLE-3 checkpoints."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from splitserve.errors import OptionError
from splitserve.loading.config import ModelConfig
from splitserve.loading.drafts import FORMAT_VERSION, VERSION_KEY
from splitserve.loading.snapshot import write_whole
from splitserve.training.head import NORM_EPS, ROPE_THETA, Head

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def claim_folder(folder: Path) -> None:
    """An earlier head may be replaced, but nothing else, least of all the model."""
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / CONFIG_FILE
    is_head = config.is_file() and f'"{VERSION_KEY}"'.encode() in config.read_bytes()
    if not is_head and (config.exists() or (folder / WEIGHTS_FILE).exists()):
        raise OptionError(f"--output: {folder} holds a model that train-draft did not write; choose another folder")


def write_head(head: Head, hot_ids: Tensor, target: ModelConfig, folder: Path, scratch: Path) -> None:
    """`scratch` is on the same file system, so that the weights appear whole."""
    shape, hot_ids = head.shape, hot_ids.cpu()
    vocab_size = target.transformers.get_text_config().vocab_size
    tensors = {name: weight.to("cpu", target.dtype).contiguous() for name, weight in head.published().items()}
    tensors["d2t"] = hot_ids - torch.arange(len(hot_ids))
    tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, hot_ids, True)
    config = {
        VERSION_KEY: FORMAT_VERSION,
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": target.context_length,
        "vocab_size": vocab_size,
        "draft_vocab_size": len(hot_ids),
        "tie_word_embeddings": False,
        "torch_dtype": str(target.dtype).removeprefix("torch."),
    }
    save_file(tensors, scratch / WEIGHTS_FILE, metadata={"format": "pt"})
    write_whole(folder / CONFIG_FILE, json.dumps(config, indent=2) + "\n")
    (scratch / WEIGHTS_FILE).chmod((folder / CONFIG_FILE).stat().st_mode)  # safetensors lets only its owner read
    (scratch / WEIGHTS_FILE).replace(folder / WEIGHTS_FILE)
