"""The options of low-rank adapters."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.parsing import option

MAX_RANK = 512
DEFAULT_MAX_RANK = 64
NAME_PATTERN = r"[^\x00-\x1f\ud800-\udfff]{1,256}"

LlamaTarget = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
T5Target = Literal["q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo"]
Gpt2Target = Literal["c_attn", "c_proj", "c_fc"]
Target = Literal[LlamaTarget, T5Target, Gpt2Target]
TARGET_MODULES: tuple[str, ...] = get_args(Target)
TargetChoice = Literal[Target, "qkv_proj", "gate_up_proj", "all"]
_GROUPS = {"all": TARGET_MODULES, "qkv_proj": TARGET_MODULES[:3], "gate_up_proj": ("gate_proj", "up_proj")}


class AdapterSource(msgspec.Struct, frozen=True, omit_defaults=True):
    lora_name: str
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    pinned: bool = False
    revision: Annotated[str, Meta(max_length=256)] | None = None  # on the hub

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_PATTERN, self.lora_name):
            raise ValueError("lora_name must be 1 to 256 printable characters")


@dataclass(frozen=True)
class AdapterOptions:
    enable_lora: bool = option(False, "Set memory aside for LoRA adapters, which can then be loaded while running.")
    lora_paths: tuple[str, ...] = option(
        (),
        "Adapters to load at the start, each as PATH, NAME=PATH or a JSON object of lora_name, lora_path and pinned. "
        "Implies --enable-lora.",
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=MAX_RANK)] | None = option(
        None, f"The highest rank of an adapter. Default: that of --lora-paths, or else {DEFAULT_MAX_RANK}."
    )
    lora_target_modules: tuple[TargetChoice, ...] = option(
        (), "The layers that adapters may change, such as q_proj. Default: those of --lora-paths, or else `all`."
    )
    max_loras_per_batch: Annotated[int, Meta(ge=1, le=256)] = option(
        8, "The adapters that the device holds at once. The base model does not count."
    )
    max_loaded_loras: Annotated[int, Meta(ge=1)] = option(1024, "The adapters that host memory holds at once.")

    def __post_init__(self) -> None:
        names = [source.lora_name for source in self.sources]
        if len(set(names)) < len(names):
            raise OptionError(f"--lora-paths: two adapters are named {max(names, key=names.count)!r}")

    @property
    def is_enabled(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def sources(self) -> list[AdapterSource]:
        return [_source(item) for item in self.lora_paths]

    @property
    def targets(self) -> set[str]:
        return {target for choice in self.lora_target_modules for target in _GROUPS.get(choice, (choice,))}


def _source(item: str) -> AdapterSource:
    name, has_name, path = item.partition("=")
    try:
        if item.lstrip().startswith("{"):
            return msgspec.json.decode(item, type=AdapterSource)
        return msgspec.convert({"lora_name": name, "lora_path": path if has_name else name}, AdapterSource)
    except (ValueError, msgspec.DecodeError) as error:
        raise OptionError(f"--lora-paths: {item!r} is not valid: {error}") from None
