"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from splitserve.errors import StartupError

# All that a frontend may need, and nothing that could run as code.
TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHT_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    """A folder that holds the small files at once. A hub model's weights come later, from the same commit."""

    name: str
    folder: Path
    is_on_hub: bool
    download_dir: str | None

    @classmethod
    def open(cls, name: str, revision: str | None, download_dir: str | None) -> "ModelSource":
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise StartupError(f"--revision applies to hub repositories, but {name} is a folder")
            return cls(name, folder, False, download_dir)
        if folder.exists() or folder.is_absolute() or name.startswith("."):
            raise StartupError(f"{name} is not a folder")
        return cls(name, _download(name, revision, download_dir, [*TOKENIZER_FILES, WEIGHT_INDEX]), True, download_dir)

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

    def tokenizer_files(self) -> dict[str, Path]:
        return {name: self.folder / name for name in TOKENIZER_FILES if self.has(name)}

    def weight_files(self) -> list[Path]:
        is_sharded = self.has(WEIGHT_INDEX)
        names = {*self.read_json(WEIGHT_INDEX).get("weight_map", {}).values()} if is_sharded else {"model.safetensors"}
        if self.is_on_hub and not all(map(self.has, names)):
            _download(self.name, self.folder.name, self.download_dir, list(names))
        for name in sorted(names):
            if not self.has(name):
                raise StartupError(f"{self.name} has no {name}; weights must be in the safetensors format")
        return [self.folder / name for name in sorted(names)]


def _download(repository: str, revision: str | None, download_dir: str | None, file_names: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, cache_dir=download_dir, allow_patterns=file_names
        )
    except hub_errors.HFValidationError:
        raise StartupError(f"{repository} is neither a folder nor a valid name for a hub repository") from None
    except hub_errors.GatedRepoError:
        raise StartupError(f"{repository} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except hub_errors.RevisionNotFoundError:
        raise StartupError(f"{repository} has no revision {revision!r}") from None
    except hub_errors.RepositoryNotFoundError:
        raise StartupError(f"{repository} is neither a folder nor on the hub; a private one needs HF_TOKEN") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through, and has changed libraries
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(f"cannot download {repository} from the hub: {cause}") from None
    return Path(folder)
