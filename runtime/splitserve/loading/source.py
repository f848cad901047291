"""Finds a model's files, in a folder, on the Hugging Face hub or in an S3 bucket."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitserve.errors import StartupError
from splitserve.loading.hub import HubRepository
from splitserve.loading.snapshot import Remote, Snapshot

SETTINGS_FILES = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
# All that a frontend may need, and nothing that could run as code.
TOKENIZER_FILES = (
    *SETTINGS_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHT_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    """A folder that holds the small files at once. A remote model's weights come later, from the same version."""

    name: str
    folder: Path
    snapshot: Snapshot | None = None

    @classmethod
    def open(cls, name: str, revision: str | None, download_dir: str | None) -> "ModelSource":
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise StartupError(f"--revision applies to hub repositories, but {name} is a folder")
            return cls(name, folder)
        if folder.exists() or folder.is_absolute() or name.startswith("."):
            raise StartupError(f"{name} is not a folder")
        snapshot = Snapshot.find(_remote(name, revision, download_dir))
        snapshot.fetch([*TOKENIZER_FILES, WEIGHT_INDEX])
        return cls(name, snapshot.folder, snapshot)

    def read_json(self, file_name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file_name).read_bytes())
        except FileNotFoundError:
            raise StartupError(f"{self.name} has no {file_name}") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {file_name} of {self.name}: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{file_name} of {self.name} is not a JSON object")
        return content

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).is_file()

    def file_names(self) -> list[str]:
        if self.snapshot is not None and self.snapshot.file_names is not None:
            return self.snapshot.file_names
        return [path.name for path in self.folder.iterdir()]

    def fetch(self, file_names: Sequence[str], advice: str = "") -> list[Path]:
        if self.snapshot is not None:
            self.snapshot.fetch(file_names)
        for name in file_names:
            if not self.has(name):
                raise StartupError(f"{self.name} has no {name}{advice}")
        return [self.folder / name for name in file_names]

    def settings_files(self) -> dict[str, Path]:
        return {name: self.folder / name for name in SETTINGS_FILES if self.has(name)}

    def tokenizer_files(self) -> dict[str, Path]:
        return {name: self.folder / name for name in TOKENIZER_FILES if self.has(name)}

    def weight_files(self) -> list[Path]:
        is_sharded = self.has(WEIGHT_INDEX)
        names = {*self.read_json(WEIGHT_INDEX).get("weight_map", {}).values()} if is_sharded else {"model.safetensors"}
        return self.fetch(sorted(names), "; weights must be in the safetensors format, or in a GGUF file")


def _remote(name: str, revision: str | None, download_dir: str | None) -> Remote:
    if name.startswith("s3://"):
        if revision is not None:
            raise StartupError(f"--revision applies to hub repositories, but {name} is in a bucket")
        from splitserve.loading.s3 import BucketPath  # its client is slow to import

        return BucketPath(name, download_dir)
    return HubRepository(name, revision, download_dir)
