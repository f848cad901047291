"""Reads an adapter that the `peft` library has saved. Anything but plain LoRA on linear layers is refused by name."""

import math
import re
from dataclasses import dataclass
from typing import Any

import msgspec
import re2
import torch

from splitserve.errors import StartupError
from splitserve.layers.adapters import Factors
from splitserve.loading.source import ModelSource
from splitserve.loading.weights import open_safetensors
from splitserve.options.adapters import TARGET_MODULES

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
FACTOR_NAME = re.compile(r"base_model\.model\.(?P<matrix>.+)\.lora_(?P<side>[AB])\.weight")

# Settings with which the two factors alone do not give the adapter's result.
VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
)
# After any other start, `peft` has changed the model's own weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Settings(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None

    def scale_of(self, matrix: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re2.fullmatch(rf"(.*\.)?({pattern})", matrix))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class StoredAdapter:
    factors: dict[str, Factors]  # by the name of the matrix, as in "model.layers.0.mlp.up_proj"

    @property
    def rank(self) -> int:
        return max(len(each.down) for each in self.factors.values())

    @property
    def targets(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.factors}


def read_adapter(path: str, revision: str | None, download_dir: str | None) -> StoredAdapter:
    source = ModelSource.open(path, revision, download_dir)
    source.fetch([CONFIG_FILE], "; it must be a LoRA adapter that peft has saved")
    settings = _checked_settings(source.read_json(CONFIG_FILE), path)
    sides: dict[str, dict[str, torch.Tensor]] = {}
    with open_safetensors(source.fetch([WEIGHTS_FILE], "; pickled weights are never loaded")) as stored:
        for name, tensor in stored.items():
            match = FACTOR_NAME.fullmatch(name)
            if not match or match["matrix"].rpartition(".")[2] not in TARGET_MODULES:
                raise StartupError(f"{path} has the tensor {name[:200]}, and only {', '.join(TARGET_MODULES)} adapt")
            if tensor.dim() != 2 or not tensor.numel() or not tensor.is_floating_point():
                raise StartupError(f"{name[:200]} of {path} is not a matrix of floats")
            sides.setdefault(match["matrix"], {})[match["side"]] = tensor.clone()  # a trainer may write over the file
    if not sides:
        raise StartupError(f"{WEIGHTS_FILE} of {path} has no tensor")
    return StoredAdapter({name: _factors(name, sides[name], settings, path) for name in sorted(sides)})


def _checked_settings(config: dict[str, Any], path: str) -> Settings:
    if config.get("peft_type") != "LORA":
        raise StartupError(f"the peft_type of {path} is {config.get('peft_type')!r}, and only LORA is supported")
    for name in VARIANTS:
        if config.get(name):
            raise StartupError(f"{path} sets {name}, which is not supported; merge it into the model instead")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise StartupError(f"{path} began as {start!r}, which changed the model; have peft save it as a plain LoRA")
    try:
        return msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"{CONFIG_FILE} of {path} is not valid: {error}") from None


def _factors(matrix: str, sides: dict[str, torch.Tensor], settings: Settings, path: str) -> Factors:
    if len(sides) != 2 or len(sides["A"]) != sides["B"].shape[1]:
        raise StartupError(f"{path} lacks a lora_A and a lora_B of one rank for {matrix[:200]}")
    try:
        return Factors(sides["A"], sides["B"], settings.scale_of(matrix, len(sides["A"])))
    except re2.error:
        raise StartupError(f"the alpha_pattern of {path} has a key that is not a regular expression") from None
