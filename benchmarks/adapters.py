"""What adapters cost: a workload on the base model, then with its requests spread over made-up adapters.

Both run on one engine. Steps with no adapter in them are the same as on an engine that has none enabled.
"""

import argparse
import itertools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from splitserve import Engine
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS, measure
from splitserve.layers.adapters import AdapterLayout
from splitserve.models.families import build_model
from splitserve.options.adapters import TARGET_MODULES


@dataclass(frozen=True)
class AdapterTarget:
    engine: Engine
    names: list[str | None]

    def generate(self, prompts: list[list[int]], output_lengths: list[int]) -> list[int]:
        settings = [{"temperature": 0, "max_new_tokens": length, "ignore_eos": True} for length in output_lengths]
        names = list(itertools.islice(itertools.cycle(self.names), len(prompts)))
        replies = self.engine.generate(input_ids=prompts, sampling_params=settings, lora_path=names)
        assert isinstance(replies, list)
        return [reply["meta_info"]["completion_tokens"] for reply in replies]


def write_adapter(shapes: dict[str, tuple[int, int]], rank: int, folder: Path) -> str:
    tensors = {}
    for name, (num_outputs, num_inputs) in shapes.items():
        for side, shape in (("A", (rank, num_inputs)), ("B", (num_outputs, rank))):
            tensors[f"base_model.model.model.{name}.lora_{side}.weight"] = (torch.randn(shape) / 64).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["W2"])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3, help="after one to warm up")
    flags = parser.parse_args()
    config = AutoConfig.for_model(**SHAPES[flags.shape])
    shapes = AdapterLayout(build_model(config, 1, torch.bfloat16, torch.device("meta")), TARGET_MODULES).shapes
    with tempfile.TemporaryDirectory() as folder:
        write_config(flags.shape, Path(folder))
        paths = {str(n): write_adapter(shapes, flags.rank, Path(folder, str(n))) for n in range(flags.adapters)}
        with Engine(model_path=folder, load_format="dummy", skip_tokenizer_init=True, lora_paths=paths) as engine:
            for title in flags.workloads:
                base = measure(WORKLOADS[title], AdapterTarget(engine, [None]), flags.runs)
                print(title, "base", base, flush=True)
                adapted = measure(WORKLOADS[title], AdapterTarget(engine, [*paths]), flags.runs)
                print(title, "adapters", adapted, f"ratio {adapted.median / base.median:.3f}", flush=True)


if __name__ == "__main__":
    main()
