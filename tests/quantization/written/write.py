"""Writes the checkpoints in this folder with AutoRound 0.16.1, which is too heavy to install for every test run.

Beside each are the logits that transformers computes from AutoRound's own dequantized copy.

pip install auto-round && PYTHONPATH=tests/support python tests/quantization/written/write.py
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound
from safetensors.torch import save_file

from tiny_models import write_tiny_model

FORMATS = {
    "awq": ("auto_awq", {"bits": 4, "sym": False}),
    "gptq-4": ("auto_gptq", {"bits": 4, "sym": False}),
    "gptq-8": ("auto_gptq", {"bits": 8, "sym": True}),
    "gptq-2": ("auto_gptq", {"bits": 2, "sym": True}),
}

for name, (format_name, settings) in FORMATS.items():
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"vocab_size": 32, "num_hidden_layers": 1, "intermediate_size": 96}
        source = write_tiny_model(f"{scratch}/source", "qwen2", **sizes)
        folders = {}
        for each in (format_name, "fake"):
            rounder = AutoRound(
                source, iters=0, group_size=32, disable_opt_rtn=True, disable_model_free=True, amp=False, **settings
            )
            rounder.quantize_and_save(f"{scratch}/{each}", format=each)
            folders[each] = next(Path(scratch, each).rglob("model.safetensors")).parent
        target = Path(__file__).with_name(name)
        target.mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(folders[format_name] / file, target / file)
        shutil.copyfile(folders["fake"] / "model.safetensors", f"{source}/model.safetensors")
        prompt = torch.randperm(32, generator=torch.Generator().manual_seed(0))
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        save_file({"prompt": prompt, "logits": model(prompt[None]).logits[0].detach()}, target / "expected.safetensors")
