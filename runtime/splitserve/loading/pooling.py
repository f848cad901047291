"""Reads how a checkpoint that does not generate makes one vector of a prompt."""

import logging
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
import torch
from torch import nn
from transformers import PreTrainedConfig

from splitserve.errors import StartupError
from splitserve.layers.pooling import Dense, Mode, NoHead, Normalize
from splitserve.loading.fingerprint import small_file_digest
from splitserve.loading.source import ModelSource
from splitserve.loading.weights import check_match, open_safetensors
from splitserve.models.bert import Encoder
from splitserve.models.decoder import Decoder
from splitserve.options import ModelOptions
from splitserve.protocol.info import PoolingInfo

logger = logging.getLogger(__name__)

Content = TypeVar("Content")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**20)]

# The files of sentence-transformers.
MODULES_FILE = "modules.json"
TEXT_FILE = "sentence_bert_config.json"
TOKENIZER_FILE = "tokenizer_config.json"
LIBRARY_FILE = "config_sentence_transformers.json"
MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class Module(msgspec.Struct):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]*\Z")] = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes between modules."""
        return re.sub(r"^sentence_transformers\.(\w+\.)*", "", self.type)


class PoolingSettings(msgspec.Struct):
    pooling_mode: Mode | list[Mode] | None = None  # older files have a flag for each


class DenseSettings(msgspec.Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class TextSettings(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[str, Any] = {}


class TokenizerSettings(msgspec.Struct):
    model_max_length: float | None = None  # where newer files keep `max_seq_length`; for none, a huge number


class LibrarySettings(msgspec.Struct):
    default_prompt_name: str | None = None
    prompts: dict[str, str | None] = {}
    activation_fn: str | None = None
    truncate_dim: Size | None = None


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...]  # their results are joined
    steps: tuple[nn.Module, ...]  # that follow; a classifier has its own, as the model's `score`
    description: str  # of both, with their weights' digests
    info: PoolingInfo


def read_pooling(
    source: ModelSource, config: PreTrainedConfig, model: Decoder, options: ModelOptions
) -> Pooling | None:
    """None for a model that generates. `model` is only an outline."""
    if not (options.is_embedding or isinstance(model.lm_head, NoHead)):
        return None
    is_encoder = isinstance(model, Encoder)
    if not is_encoder and not getattr(config, "is_causal", True):
        raise StartupError("is_causal is false in config.json, and decoders that attend both ways are not supported")
    if source.snapshot is not None:
        source.snapshot.fetch([MODULES_FILE, TEXT_FILE, LIBRARY_FILE])
    library = _read_optional(source, LIBRARY_FILE, LibrarySettings)
    if prompt := library.prompts.get(library.default_prompt_name or ""):
        logger.warning("sentence-transformers would put %r before each text; here, clients must do that", prompt)
    mode: Mode = "cls" if is_encoder else "lasttoken"
    if hasattr(model, "score"):
        info = _classifier_info(config, library, is_encoder)
        return Pooling((mode,), (), f"{mode}, classifier of {info.labels}", info)
    if source.has(MODULES_FILE):
        return _read_modules(source, model.shape.width, library.truncate_dim, options)
    return Pooling((mode,), (Normalize(),), f"{mode}, Normalize", PoolingInfo(size=model.shape.width, is_unit=True))


def _classifier_info(config: PreTrainedConfig, library: LibrarySettings, is_encoder: bool) -> PoolingInfo:
    is_reward = any(name.endswith("ForRewardModel") for name in config.architectures or ())  # whatever its labels say
    names: dict[Any, str] = config.id2label or {}
    labels = [names.get(index, f"LABEL_{index}") for index in range(1 if is_reward else len(names))]
    activation = (
        library.activation_fn
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return PoolingInfo(
        size=len(labels),
        labels=labels,
        problem_type=config.problem_type or "",
        ranks_by_sigmoid=str(activation).endswith(".Sigmoid"),
        padding_id=None if is_encoder else config.get_text_config(decoder=True).pad_token_id,
    )


def _read_modules(source: ModelSource, width: int, max_size: int | None, options: ModelOptions) -> Pooling:
    modules = [module for module in _read(source, MODULES_FILE, list[Module]) if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or not {*kinds[2:]} <= {"Dense", "Normalize"}:
        raise StartupError(
            f"{MODULES_FILE} of {source.name} has {', '.join(kinds) or 'no module'}; it may have a Transformer in the "
            "top folder, a Pooling, and then any of Dense and Normalize"
        )
    modes = _read_modes(source, f"{modules[1].path}/config.json")
    size, words = len(modes) * width, ["+".join(modes)]
    steps: list[nn.Module] = []
    for module in modules[2:]:
        step, size, word = _read_dense(source, module, size) if module.kind == "Dense" else (Normalize(), size, "")
        steps.append(step)
        words.append(module.kind + word)
    if max_size is not None and max_size < size:
        steps.append(nn.ZeroPad1d((0, max_size - size)))  # negative padding cuts
        words.append(f"the first {max_size}")
        size = max_size
    text = _read_optional(source, TEXT_FILE, TextSettings)
    if "message" in text.modality_config:
        logger.warning("sentence-transformers would put each text into the chat template; here, clients must do that")
    length = text.max_seq_length or _read_optional(source, TOKENIZER_FILE, TokenizerSettings).model_max_length or 0
    info = PoolingInfo(
        size=size,
        is_unit=bool(steps) and isinstance(steps[-1], Normalize),
        truncated_length=int(length) if 1 <= length < 2**31 and options.context_length is None else None,
        lowers_case=text.do_lower_case,
    )
    return Pooling(modes, tuple(steps), ", ".join(words), info)


def _read_modes(source: ModelSource, file_name: str) -> tuple[Mode, ...]:
    named, flags = _read(source, file_name, PoolingSettings).pooling_mode, source.read_json(file_name)
    flagged = [mode for mode, flag in zip(get_args(Mode), MODE_FLAGS, strict=True) if flags.get(f"pooling_mode_{flag}")]
    modes = [named] if isinstance(named, str) else named or flagged
    if not modes or len(set(modes)) < len(modes):
        raise StartupError(f"{file_name} of {source.name} must choose one or more different pooling modes")
    if flags.get("include_prompt") is False and modes != ["lasttoken"]:
        logger.warning("sentence-transformers would leave a text's prompt out of the pooling; here, all of it counts")
    return tuple(modes)


def _read_dense(source: ModelSource, module: Module, num_inputs: int) -> tuple[nn.Module, int, str]:
    """The layer, its number of outputs, and what tells it from others."""
    settings, where = _read(source, f"{module.path}/config.json", DenseSettings), f"{module.path} of {source.name}"
    activation = re.sub(r"^torch\.(\w+\.)*", "", settings.activation_function)
    if activation not in ACTIVATIONS:
        raise StartupError(f"{where} has the activation {activation}; these are supported: {', '.join(ACTIVATIONS)}")
    if settings.use_residual:
        raise StartupError(f"{where} sets use_residual, which is not supported")
    if settings.in_features != num_inputs:
        raise StartupError(f"{where} takes {settings.in_features} values, and the module before it gives {num_inputs}")
    files = source.fetch([f"{module.path}/model.safetensors"], "; pickled weights are never loaded")
    dense = Dense(num_inputs, settings.out_features, settings.bias, torch.float32)
    with open_safetensors(files, own_name=lambda name: name.removeprefix("linear.")) as stored:
        try:
            check_match(dense.state_dict(), stored)
        except StartupError as error:
            raise StartupError(f"{where}: {error}") from None
        dense.load_state_dict(stored)
    word = f" ({activation}, {small_file_digest(files[0])})"
    return nn.Sequential(dense, ACTIVATIONS[activation]()), settings.out_features, word


def _read_optional(source: ModelSource, file_name: str, content: type[Content]) -> Content:
    return _read(source, file_name, content) if source.has(file_name) else content()


def _read(source: ModelSource, file_name: str, content: type[Content]) -> Content:
    if file_name.startswith("/"):
        raise StartupError(f"{MODULES_FILE} of {source.name} has a Pooling or a Dense without a path")
    try:
        return msgspec.json.decode(source.fetch([file_name])[0].read_bytes(), type=content)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {file_name} of {source.name}: {error}") from None
