"""Makes up the files of a benchmark model, at their real sizes."""

import itertools
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from splitserve.bench.shapes import SHAPES
from splitserve.loading.weights import checkpoint_views, fill_dummy
from splitserve.models.families import build_model


def write_tokenizer(shape: str, folder: Path) -> None:
    """Byte-level BPE in which every id is a short word, so that each token makes text to stream."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = (
        "Ġ" + "".join(letters) for n in range(1, 5) for letters in itertools.product(string.ascii_lowercase, repeat=n)
    )
    merged = list(itertools.islice(words, SHAPES[shape]["vocab_size"] - len(alphabet)))
    vocabulary = {token: token_id for token_id, token in enumerate(alphabet + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_weights(shape: str, folder: Path) -> None:
    """The dummy weights as a safetensors file, which any engine can load."""
    model = build_model(AutoConfig.for_model(**SHAPES[shape]), 1, torch.bfloat16, torch.device("cpu"))
    fill_dummy(model)
    views = checkpoint_views(model)
    tensors = {name if name.startswith("lm_head") else f"model.{name}": view.clone() for name, view in views.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
