"""The models that the tests copy to the nodes. Run it to download the real one ahead of time."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    files = ["config.json", "generation_config.json", "*token*.json", "vocab.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=files))


def stage(folder):
    """Fill `folder` with hub/, a Hugging Face cache that holds the real model, two tiny ones, and an empty cache/."""
    from tiny_models import write_tiny_model

    snapshot = download()
    repository = folder / "hub" / snapshot.parents[1].name
    shutil.copytree(snapshot, repository / "snapshots" / snapshot.name)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    write_tiny_model(folder / "tiny")
    write_tiny_model(folder / "other", seed=1)
    (folder / "cache").mkdir()
    (folder / "cache").chmod(0o777)  # Kubernetes leaves the owner of a host path alone


if __name__ == "__main__":
    download()
