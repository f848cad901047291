"""What a round of speculation costs, in plain steps, and what useless drafts cost a full server.

The weights are random, so this says nothing about acceptance: acceptance.py measures that.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import splitserve
from splitserve.bench.shapes import SHAPES
from splitserve.bench.workloads import WORKLOADS, EngineTarget

HEAD = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}


def measure(model: Path, workloads: list[str], num_runs: int, **settings: Any) -> list[float]:
    with splitserve.Engine(model_path=str(model), load_format="dummy", skip_tokenizer_init=True, **settings) as engine:
        target, figures = EngineTarget(engine, {"temperature": 0}), []
        target.generate([[1] * 128], [8])
        for name in workloads:
            figures.append(statistics.median(WORKLOADS[name].run_once(target) for _ in range(num_runs)))
        if accept_length := engine.get_server_info()["internal_states"][0].get("avg_spec_accept_length"):
            print(f"accept length {accept_length:.3f}, by luck")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, head, config = Path(folder, "model"), Path(folder, "head"), SHAPES[arguments.shape]
        for path, settings in ((model, config), (head, config | HEAD)):
            path.mkdir()
            (path / "config.json").write_text(json.dumps(settings))
        drafting = {"speculative_draft_model_path": str(head), "speculative_num_steps": 3}
        step_ms, plain_rate = measure(model, ["W1", "W2"], arguments.runs)
        (round_ms,) = measure(model, ["W1"], arguments.runs, **drafting, disable_adaptive_speculation=True)
        adaptive_ms, rate = measure(model, ["W1", "W2"], arguments.runs, **drafting)
    print(f"a plain step: {step_ms:.2f} ms; plain W2: {plain_rate:,.0f} tokens/s")
    print(f"a round of three drafts: {round_ms:.2f} ms, or {round_ms / step_ms:.2f} plain steps")
    print(f"useless drafts cost W1 {1 - step_ms / adaptive_ms:.1%} and W2 {1 - rate / plain_rate:.1%}")


if __name__ == "__main__":
    main()
