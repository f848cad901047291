"""A model's files are data, whatever they ask for."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from splitserve.errors import StartupError
from splitserve.loading.config import read_config
from splitserve.loading.source import ModelSource
from splitserve.options import ModelOptions
from splitserve.training.teacher import Teacher


@pytest.fixture
def model_with(tiny_model, tmp_path):
    def write(**settings):
        folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return ModelSource("model", folder)

    return write


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [("llama", "LlamaForCausalLM"), ("olmo", "OlmoForCausalLM"), ("t5", "OlmoForCausalLM"), ("own", "OwnForCausalLM")],
)
def test_a_models_own_code_is_neither_run_nor_offered(model_with, tmp_path, monkeypatch, model_type, architecture):
    """For a type that it has no decoder of, transformers would ask on the terminal."""
    questions, classes = [], dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own")
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "no")
    source = model_with(model_type=model_type, architectures=[architecture], auto_map=classes)
    (source.folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    with contextlib.nullcontext() if model_type in ("llama", "olmo") else pytest.raises(StartupError):
        read_config(source, ModelOptions(model_path=str(source.folder)))
    assert (questions, (tmp_path / "ran").exists()) == ([], False)


def test_a_model_cannot_choose_the_attention_kernel_for_training(model_with):
    """transformers would fetch one that is named like a repository."""
    teacher = Teacher(model_with(attn_implementation="its_own"), torch.arange(8), torch.device("cpu"))
    assert teacher.embed.num_embeddings == 512


def test_pickled_weights_are_refused(model_with):
    source = model_with()
    (source.folder / "model.safetensors").rename(source.folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="safetensors"):
        source.weight_files()
