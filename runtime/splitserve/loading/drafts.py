"""Finds a draft model, checks that it fits its target, and loads it."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from splitserve.errors import StartupError
from splitserve.layers.weights import Linear, allocate, rows_at
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.config import ModelConfig, read_config, rope_of
from splitserve.loading.fingerprint import fingerprint, weight_file_digests
from splitserve.loading.gguf.source import open_model
from splitserve.loading.head_config import head_config
from splitserve.loading.kinds import check_features
from splitserve.loading.source import WEIGHT_INDEX, ModelSource
from splitserve.loading.weights import check_fit, checkpoint_views, fill_dummy, open_safetensors
from splitserve.models.decoder import Decoder
from splitserve.models.draft_heads import DraftHead, Eagle, Eagle3, NextTokenLayer
from splitserve.options import ModelOptions
from splitserve.options.compatibility import Feature
from splitserve.options.speculation import Algorithm, SpeculationOptions

TORCH_FILE = "pytorch_model.bin"  # as most EAGLE heads are published
NEXTN_ARCHITECTURE = "DeepseekV3ForCausalLM"
VERSION_KEY, FORMAT_VERSION = "splitserve_draft_version", 1  # in the config.json of a head from `train-draft`


@dataclass(frozen=True)
class Draft:
    """A draft model whose files are at hand, and which fits its target."""

    name: str
    algorithm: Algorithm
    checkpoint: Checkpoint
    token_map: torch.Tensor | None

    @classmethod
    def fetch(
        cls, options: SpeculationOptions, model: ModelOptions, target: Checkpoint, features: Set[Feature]
    ) -> "Draft":
        """`features` are those that apply to the draft as well."""
        path, revision = options.speculative_draft_model_path, options.speculative_draft_model_revision
        own = ModelOptions(
            model_path=path or model.model_path,
            revision=revision if path else model.revision,
            download_dir=model.download_dir,
            load_format="dummy" if model.load_format == "dummy" else "auto",
            dtype=str(target.config.dtype).removeprefix("torch."),  # type: ignore[arg-type]
            context_length=target.config.context_length,
            allow_longer_context=True,
        )
        with _blamed_on(own.model_path):
            source = open_model(own.model_path, own.revision, own.download_dir, own.load_format)
            algorithm = _algorithm_for(source.read_json("config.json"), options)
            checkpoint = _checkpoint_of(source, algorithm, own, target)
            if algorithm == "STANDALONE":
                check_features(checkpoint.config, features)
            else:
                check_features(target.config, {Feature.DRAFT_HEAD})
            outline, wanted = checkpoint.outline(), target.outline().shape.vocab_size
            if outline.shape.vocab_size != wanted:
                raise StartupError(f"its vocabulary has {outline.shape.vocab_size} tokens, and the model's {wanted}")
            if own.load_format != "dummy":
                checkpoint = dataclasses.replace(checkpoint, weight_files=_weight_files(source, algorithm))
        token_map = None
        if options.speculative_token_map is not None:
            if algorithm not in ("EAGLE", "NEXTN"):
                raise StartupError(f"--speculative-token-map is for EAGLE and NEXTN, and this draft is {algorithm}")
            token_map = _read_token_map(options.speculative_token_map, model.download_dir, wanted)
        return cls(own.model_path, algorithm, checkpoint, token_map)

    def divided_by(self, divide: Callable[[Decoder], None]) -> "Draft":
        """Raises `StartupError` now, and not after the model has loaded."""
        checkpoint = dataclasses.replace(self.checkpoint, divide=divide)
        with _blamed_on(self.name):
            checkpoint.held_outline()
        return dataclasses.replace(self, checkpoint=checkpoint)

    def load(self, device: torch.device) -> tuple[Decoder, str]:
        """The model, which has yet to be `attach`ed, and its fingerprint."""
        with _blamed_on(self.name):
            if self.algorithm not in ("EAGLE", "EAGLE3"):
                return self.checkpoint.load(device)
            config, files = self.checkpoint.config, self.checkpoint.weight_files
            head = self.checkpoint.held_outline(config.context_length, device)
            assert isinstance(head, DraftHead)
            allocate(head, device)
            _fill_eagle(head, files, device)
            return head, fingerprint([config.overrides, *weight_file_digests(files or [])])

    def attach(self, model: Decoder, target: Decoder) -> None:
        if not isinstance(model, DraftHead):
            return
        model.borrow_from(target)
        if self.token_map is not None:
            if type(whole := model.lm_head) is not Linear:
                raise StartupError("--speculative-token-map needs a model whose output layer is not quantized")
            model.token_map = self.token_map.to(whole.weight.device)
            with model.token_map.device:
                model.lm_head = Linear(whole.num_inputs, len(model.token_map), False, whole.weight.dtype)
            model.lm_head.weight.copy_(rows_at(whole.weight, model.token_map, whole.joint))


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{name} cannot be the draft model: {error}") from None


def _algorithm_for(settings: dict[str, Any], options: SpeculationOptions) -> Algorithm:
    """Many heads' files call them plain Llamas, and SGLang takes EAGLE and NEXTN for each other."""
    asked, architecture = options.speculative_algorithm, "".join(map(str, _architectures(settings)))
    is_deepseek = architecture.startswith(NEXTN_ARCHITECTURE)
    if options.speculative_draft_model_path is None and not (is_deepseek and settings.get("num_nextn_predict_layers")):
        raise StartupError("it has no next-token layer of its own; give --speculative-draft-model-path")
    found: Algorithm | None = None
    if "Eagle3" in architecture or "draft_vocab_size" in settings:
        found = "EAGLE3"
    elif "Eagle" in architecture:
        found = "EAGLE"
    elif architecture.endswith("NextN"):
        found = "NEXTN"
    if asked in ("EAGLE", "NEXTN"):
        asked = "NEXTN" if is_deepseek else "EAGLE"
    if found and asked and found != asked:
        raise StartupError(f"it is made for {found}, and --speculative-algorithm is {options.speculative_algorithm}")
    return found or asked or "STANDALONE"


def _architectures(settings: dict[str, Any]) -> list[object]:
    if not isinstance(names := settings.get("architectures") or [], list):
        raise StartupError(f"architectures in its config.json must be a list, and is {names!r}")
    return names


def _checkpoint_of(source: ModelSource, algorithm: Algorithm, own: ModelOptions, target: Checkpoint) -> Checkpoint:
    """Without its weights."""
    if algorithm == "STANDALONE":
        return Checkpoint(_standalone_config(source, own), {}, None)
    head = {"NEXTN": NextTokenLayer, "EAGLE": Eagle, "EAGLE3": Eagle3}[algorithm]
    family = functools.partial(head, target=target.outline().shape)
    if algorithm == "NEXTN":
        plain = dataclasses.replace(own, json_model_override_args=json.dumps({"architectures": [NEXTN_ARCHITECTURE]}))
        return Checkpoint(read_config(source, plain), {}, None, family)
    settings = source.read_json("config.json")
    if (version := settings.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise StartupError(f"its {VERSION_KEY} is {version!r}, and this release reads {FORMAT_VERSION}; upgrade it")
    config, identity = head_config(settings), json.dumps(settings, sort_keys=True)
    return Checkpoint(
        ModelConfig(config, target.config.dtype, target.config.context_length, [], identity), {}, None, family
    )


def _standalone_config(source: ModelSource, own: ModelOptions) -> ModelConfig:
    """It gets the target's context length. Past its own, rotary positions only make worse drafts."""
    config = read_config(source, dataclasses.replace(own, context_length=None))
    limit, wanted = config.context_length, own.context_length or 0
    if limit < wanted and not rope_of(config.transformers):
        raise StartupError(
            f"it has {limit} positions, and the model's context is {wanted}; pass --context-length {limit}"
        )
    return dataclasses.replace(config, context_length=wanted)


def _weight_files(source: ModelSource, algorithm: Algorithm) -> list[Path]:
    names = set(source.file_names())
    if TORCH_FILE not in names or names & {"model.safetensors", WEIGHT_INDEX}:
        return source.weight_files()
    if algorithm not in ("EAGLE", "EAGLE3"):
        raise StartupError(
            f"{TORCH_FILE} is read only for EAGLE heads; if it is one, pass --speculative-algorithm EAGLE"
        )
    return source.fetch([TORCH_FILE])


def _fill_eagle(head: DraftHead, files: list[Path] | None, device: torch.device) -> None:
    num_logits = head.lm_head.num_outputs if isinstance(head.lm_head, Linear) else head.shape.vocab_size
    num_logits, _ = head.share.whole_shape("lm_head.weight", (num_logits, head.shape.width))
    offsets = torch.zeros(num_logits, dtype=torch.int64)
    if files is None:
        fill_dummy(head)
    else:
        views = checkpoint_views(head)
        with _open_tensors(files, head) as stored:
            if num_logits < head.shape.vocab_size and "d2t" not in stored:
                raise StartupError("the checkpoint lacks the tensor d2t")
            offsets = stored.pop("d2t", offsets).clone()
            if isinstance(head, Eagle):
                stored.setdefault("fc.bias", torch.zeros(head.shape.width))
            check_fit(head, views, stored)
            for name, view in views.items():
                head.share.fill(name, view, stored[name])
    if offsets.shape != (num_logits,):
        raise StartupError(f"d2t is {list(offsets.shape)}, but config.json implies [{num_logits}]")
    if num_logits != head.shape.vocab_size or offsets.any():
        head.token_map = _checked_ids(torch.arange(num_logits) + offsets, "d2t", head.shape.vocab_size).to(device)


@contextlib.contextmanager
def _open_tensors(files: list[Path], head: DraftHead) -> Iterator[dict[str, torch.Tensor]]:
    if files[0].name != TORCH_FILE:
        with open_safetensors(files, own_name=head.held_name) as stored:
            yield stored
        return
    content = _load_data(files[0])
    if not (isinstance(content, dict) and all(isinstance(each, torch.Tensor) for each in content.values())):
        raise StartupError(f"{TORCH_FILE} is not a dictionary of tensors")
    yield {own: tensor for name, tensor in content.items() if (own := head.held_name(str(name)))}


def _read_token_map(name: str, download_dir: str | None, vocab_size: int) -> torch.Tensor:
    path = Path(name).expanduser()
    if not path.is_file():
        folder, _, file_name = name.rpartition("/")
        if not folder or name.startswith(("/", ".", "~")):
            raise StartupError(f"--speculative-token-map: {name} is not a file")
        (path,) = ModelSource.open(folder, None, download_dir).fetch([file_name])
    try:
        token_ids = torch.as_tensor(_load_data(path))
    except (TypeError, ValueError, RuntimeError):
        token_ids = torch.empty(0)
    return _checked_ids(token_ids, f"--speculative-token-map: {name}", vocab_size)


def _load_data(path: Path) -> Any:
    """Tensors and plain values. A file that would run code is refused."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle raises almost anything
        raise StartupError(f"{path} is not a file from torch.save that holds only tensors and numbers") from None


def _checked_ids(token_ids: torch.Tensor, subject: str, vocab_size: int) -> torch.Tensor:
    is_list = token_ids.dim() == 1 and token_ids.dtype in (torch.int32, torch.int64) and len(token_ids) > 0
    if not (
        is_list and 0 <= token_ids.min() <= token_ids.max() < vocab_size and len(token_ids.unique()) == len(token_ids)
    ):
        raise StartupError(f"{subject} must give a flat list of different token ids below {vocab_size}")
    return token_ids.long()
