"""From options to a model on its device, with its identity."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from splitserve.loading.config import ModelConfig, read_config
from splitserve.loading.fingerprint import fingerprint, small_file_digest, weight_file_digests
from splitserve.loading.source import ModelSource
from splitserve.loading.weights import fill_dummy, load_safetensors
from splitserve.models.decoder import Decoder
from splitserve.models.families import build_model, decoder_shape
from splitserve.options import ModelOptions

logger = logging.getLogger(__name__)

MODEL_SETTINGS_FILES = ("config.json", "generation_config.json")


@dataclass(frozen=True)
class Checkpoint:
    """A supported model whose files are all at hand."""

    config: ModelConfig
    tokenizer_files: dict[str, Path]
    weight_files: list[Path] | None  # None for dummy weights

    @classmethod
    def fetch(cls, options: ModelOptions) -> "Checkpoint":
        source = ModelSource.open(options.model_path, options.revision, options.download_dir)
        config = read_config(source, options)
        tokenizer_files = source.tokenizer_files()
        if options.tokenizer_path is not None:
            tokenizer_source = ModelSource.open(options.tokenizer_path, None, options.download_dir)
            of_model = {name: path for name, path in tokenizer_files.items() if name in MODEL_SETTINGS_FILES}
            tokenizer_files = tokenizer_source.tokenizer_files() | of_model
        return cls(config, tokenizer_files, None if options.load_format == "dummy" else source.weight_files())

    def weight_bytes(self) -> int:
        with torch.device("meta"):
            model = Decoder(decoder_shape(self.config.transformers), torch.empty(0), self.config.dtype)
        return sum(parameter.nbytes for parameter in model.parameters())

    def load(self, device: torch.device) -> tuple[Decoder, str]:
        """The model, and the fingerprint of its weights, their type and its tokenizer."""
        start = time.monotonic()
        model = build_model(self.config.transformers, self.config.context_length, self.config.dtype, device)
        if self.weight_files is None:
            fill_dummy(model)
            weight_digests = ["dummy"]
        else:
            with ThreadPoolExecutor(1) as thread:
                hashing = thread.submit(weight_file_digests, self.weight_files)
                load_safetensors(model, self.weight_files)
                weight_digests = hashing.result()
        logger.info("Loaded the weights in %.1f s", time.monotonic() - start)
        return model, self.identity()(weight_digests)

    def identity(self) -> Callable[[Sequence[str]], str]:
        """Reads all but the weights now. The result makes the model's fingerprint from its weight files' digests."""
        tokenizer_digests = [f"{name}={small_file_digest(path)}" for name, path in sorted(self.tokenizer_files.items())]
        settings = [str(self.config.dtype), self.config.overrides]
        return lambda weight_digests: fingerprint([*settings, *weight_digests, *tokenizer_digests])
