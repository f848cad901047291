"""Runs Splitserve and its peers one after another, on the same weights, and prints a table.

    python benchmarks/compare.py --folder /data/bench --sglang /opt/sglang/bin/python

Run it twice to compare start-up times: the first run fills every engine's compile caches.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from model_folder import write_weights
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS

HERE = Path(__file__).parent
RUN_TIMEOUT_S = 1800


def prepare_model(shape: str, folder: Path) -> Path:
    model_path = folder / shape
    if not (model_path / "config.json").exists():
        model_path.mkdir(parents=True, exist_ok=True)
        write_weights(shape, model_path)
        write_config(shape, model_path)  # last, as the sign that the folder is whole
    return model_path


def run_engine(python: str, engine: str, model_path: Path, repeats: int) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as output:
        arguments = [engine, model_path, repeats, time.time(), output.name]
        subprocess.run([python, HERE / "run_engine.py", *map(str, arguments)], check=True, timeout=RUN_TIMEOUT_S)
        figures: dict[str, Any] = json.load(output)
    return figures


def table(shape: str, results: dict[str, dict[str, Any]], roofline: dict[str, float]) -> str:
    def row(title: str, speeds: dict[str, float], *rest: str) -> list[str]:
        return [title, f"{speeds['W1']:.3f}", f"{speeds['W2']:,.0f}", f"{speeds['W3']:,.0f}", *rest]

    speeds = {engine: {name: figures[name]["median"] for name in WORKLOADS} for engine, figures in results.items()}
    rows = [[shape, *(f"{name}, {each.unit}" for name, each in WORKLOADS.items()), "First token, s", "KV pool, tokens"]]
    rows.append(["---"] * len(rows[0]))
    for engine, figures in results.items():
        start_and_pool = f"{figures['first_token_s']:.1f}", f"{figures['pool_tokens']:,}"
        rows.append(row(f"{engine} {figures['version']}", speeds[engine], *start_and_pool))
    rows.append(row("roofline", roofline, "", ""))
    ours = speeds.pop("splitserve")
    for engine, theirs in speeds.items():
        ratios = (theirs["W1"] / ours["W1"], ours["W2"] / theirs["W2"], ours["W3"] / theirs["W3"])
        rows.append([f"times as fast as {engine}", *(f"{ratio:.2f}" for ratio in ratios), "", ""])
    return "\n".join("| " + " | ".join(cells) + " |" for cells in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="where the made-up models are kept: 17 GB")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--sglang", metavar="PYTHON", help="the interpreter that has SGLang installed")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    pythons = {"splitserve": sys.executable, "sglang": arguments.sglang}
    # In a process of its own, so that this one never holds GPU memory.
    roofline = json.loads(subprocess.check_output([sys.executable, HERE / "roofline.py"], timeout=RUN_TIMEOUT_S))
    print(roofline["rates"])
    for shape in arguments.models:
        model_path = prepare_model(shape, arguments.folder)
        results = {
            engine: run_engine(python, engine, model_path, arguments.repeats)
            for engine, python in pythons.items()
            if python
        }
        print(table(shape, results, roofline[shape]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
