"""From options to a model on its device, with its identity."""

from collections.abc import Callable, Collection, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from splitserve.layers.quantized import held_bytes
from splitserve.layers.rotary import uses_long_factors
from splitserve.layers.weights import allocate, derive_weights, num_projection_weights
from splitserve.loading.config import ModelConfig, read_config, rope_of
from splitserve.loading.fingerprint import fingerprint, small_file_digest, weight_file_digests
from splitserve.loading.gguf.source import open_model
from splitserve.loading.gguf.weights import load_gguf
from splitserve.loading.kinds import check_features
from splitserve.loading.quantization import Recipe
from splitserve.loading.quantized_weights import load_quantized, quantize_while_loading
from splitserve.loading.rounding import bits_per_weight
from splitserve.loading.weights import fill_dummy, load_safetensors
from splitserve.models.decoder import Decoder, Family
from splitserve.models.families import outline_model
from splitserve.models.headless import drop_head
from splitserve.options import ModelOptions
from splitserve.options.compatibility import Feature
from splitserve.progress import stage

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Checkpoint:
    """A supported model whose files are all at hand."""

    config: ModelConfig
    tokenizer_files: dict[str, Path]
    weight_files: list[Path] | None  # None for dummy weights
    family: Family | None = None  # in place of the one that config.json names
    divide: Callable[[Decoder], None] | None = None  # makes one rank's share of an outline

    @classmethod
    def fetch(cls, options: ModelOptions, features: Set[Feature] = frozenset()) -> "Checkpoint":
        """Raises `StartupError`, with no weight fetched, if the model cannot have one of `features`."""
        source = open_model(options.model_path, options.revision, options.download_dir, options.load_format)
        config = read_config(source, options)
        check_features(config, features)
        tokenizer_source = source
        if options.tokenizer_path is not None:
            tokenizer_source = open_model(options.tokenizer_path, None, options.download_dir)
        tokenizer_files = tokenizer_source.tokenizer_files() | source.settings_files()
        return cls(config, tokenizer_files, None if options.load_format == "dummy" else source.weight_files())

    def weight_bytes(self) -> int:
        """What the model will take, or about that if it is quantized."""
        model = self.held_outline()
        quantization, num_bytes = self.config.quantization, held_bytes(model)
        if isinstance(quantization, Recipe):
            saved_bytes = self.config.dtype.itemsize - bits_per_weight(quantization) / 8
            return num_bytes - int(num_projection_weights(model.layers) * saved_bytes)
        if quantization is not None:
            held = num_bytes / held_bytes(self.outline()) if self.divide else 1
            return min(num_bytes, int(held * sum(path.stat().st_size for path in self.weight_files or ())))
        return num_bytes

    def load(self, device: torch.device) -> tuple[Decoder, str]:
        """The model, and the fingerprint of its weights, their type and quantization, and its tokenizer."""
        model = self.held_outline(self.config.context_length, device)
        with ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(weight_file_digests, self.weight_files or [])
            self._fill(model, device)
            derive_weights(model)
            model.check_loaded()
            with nullcontext() if hashing.done() else stage("Fingerprinting the weights"):
                weight_digests = hashing.result() or ["dummy"]
        return model, self.identity()(weight_digests)

    def identity(self) -> Callable[[Sequence[str]], str]:
        """Reads all but the weights now. The result makes the model's fingerprint from its weight files' digests."""
        tokenizer_digests = [f"{name}={small_file_digest(path)}" for name, path in sorted(self.tokenizer_files.items())]
        settings = [str(self.config.dtype), self.config.overrides]
        if isinstance(self.config.quantization, Recipe):  # a checkpoint's own is in its files
            settings.append(self.config.quantization.name)
        if uses_long_factors(rope_of(self.config.transformers), self.config.context_length):
            settings.append("long_factor")
        if self.config.pooling is not None:
            settings.append(self.config.pooling.description)
        return lambda weight_digests: fingerprint([*settings, *weight_digests, *tokenizer_digests])

    def outline(self, context_length: int = 1, device: torch.device = HOST) -> Decoder:
        """The model without memory for its weights."""
        model = outline_model(self.config.transformers, context_length, self.config.dtype, device, self.family)
        if self.config.pooling is not None:
            drop_head(model)
        return model

    def held_outline(self, context_length: int = 1, device: torch.device = HOST) -> Decoder:
        """Of what this rank holds."""
        model = self.outline(context_length, device)
        if self.divide is not None:
            self.divide(model)
        return model

    def _fill(self, model: Decoder, device: torch.device) -> None:
        files, quantization, dtype = self.weight_files, self.config.quantization, self.config.dtype
        dealt_with: Collection[str] = ()
        if isinstance(quantization, Recipe):
            dealt_with = quantize_while_loading(model, files, quantization, dtype, device)
        elif quantization is not None and quantization.method == "gguf":
            load_gguf(model, files or (), dtype, device)
            return
        elif quantization is not None:
            dealt_with = load_quantized(model, files or (), quantization, dtype, device)
        allocate(model, device)
        if files is None:
            fill_dummy(model)
        else:
            load_safetensors(model, files, dealt_with)
