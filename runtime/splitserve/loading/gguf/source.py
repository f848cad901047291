"""Finds a GGUF file, and makes it look like a model's folder to all but the loader of weights."""

import atexit
import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from splitserve.errors import StartupError
from splitserve.loading.fingerprint import fingerprint
from splitserve.loading.gguf.header import Header, read_header
from splitserve.loading.gguf.settings import model_settings
from splitserve.loading.gguf.tokenizer import tokenizer_texts
from splitserve.loading.hub import split_file_name
from splitserve.loading.snapshot import write_whole
from splitserve.loading.source import ModelSource

SUFFIX = ".gguf"
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


@dataclass(frozen=True, kw_only=True)
class GgufSource(ModelSource):
    parts: list[Path]
    header: Header

    def tokenizer_files(self) -> dict[str, Path]:
        with _checking_metadata(self.name):
            texts = tokenizer_texts(self.header.metadata)
        folder = _folder_with(texts)
        return self.settings_files() | {name: folder / name for name in texts}

    def weight_files(self) -> list[Path]:
        return self.parts


def open_model(name: str, revision: str | None, download_dir: str | None, load_format: str = "auto") -> ModelSource:
    """`name` may end in a GGUF file. If it does not, config.json goes before GGUF files unless those are asked for."""
    place, file_name = _split(name)
    if file_name is not None and load_format == "safetensors":
        raise StartupError(f"--load-format safetensors: {name} is a GGUF file")
    source = ModelSource.open(place, revision, download_dir)
    if file_name is None and (load_format == "gguf" or (load_format == "auto" and not source.has("config.json"))):
        file_name = _only_file(source)
        if file_name is None and load_format == "gguf":
            raise StartupError(f"--load-format gguf: {name} has no {SUFFIX} file")
    if file_name is None:
        return source
    parts = source.fetch(_parts_of(file_name))
    header = read_header(parts)
    with _checking_metadata(name):
        config = json.dumps(model_settings(header))
    return GgufSource(name, _folder_with({"config.json": config}), parts=parts, header=header)


def _split(name: str) -> tuple[str, str | None]:
    path = Path(name).expanduser()
    if not name.endswith(SUFFIX) or path.is_dir():
        return name, None
    if name.startswith("s3://"):
        return name.rpartition("/")[0], path.name
    if path.exists() or path.is_absolute() or name.startswith(".") or "/" not in name:
        return str(path.parent), path.name
    return split_file_name(name)


def _only_file(source: ModelSource) -> str | None:
    names = sorted({_parts_of(name)[0] for name in source.file_names() if name.endswith(SUFFIX)})
    if len(names) > 1:
        raise StartupError(f"{source.name} has several GGUF files; add one of these to the path: {', '.join(names)}")
    return names[0] if names else None


def _parts_of(file_name: str) -> list[str]:
    if (part := PART.search(file_name)) is None or not int(part[2]):
        return [file_name]
    return [PART.sub(f"-{index + 1:05}-of-{part[2]}{SUFFIX}", file_name) for index in range(int(part[2]))]


@contextlib.contextmanager
def _checking_metadata(name: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{name} lacks {error.args[0]}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise StartupError(f"the metadata of {name} is not valid: {error}") from None


def _folder_with(texts: dict[str, str]) -> Path:
    """It lasts, since grammars read the tokenizer later, and is named by its content, so processes can share it."""
    folder = platformdirs.user_cache_path("splitserve") / "gguf-v1" / fingerprint([*texts, *texts.values()])
    try:
        _fill(folder, texts)
    except OSError:  # the cache may be read-only
        folder = Path(tempfile.mkdtemp(prefix="splitserve-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _fill(folder, texts)
    return folder


def _fill(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        if not (folder / name).is_file():
            write_whole(folder / name, text)
