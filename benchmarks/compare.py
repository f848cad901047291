"""Runs Splitserve and its peers one after another, on the same weights, and prints a table for each model.

    python benchmarks/compare.py --folder /data/bench --sglang /opt/sglang/bin/python --vllm /opt/vllm/bin/python

Run it twice to compare start-up times: the first run fills every engine's compile caches.

With --record, peers may run on different days or machines. The table then has each peer's latest run, as a ratio to the
Splitserve that ran beside it. Without --folder, it only prints the record.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.bench.shapes import COMPARED_SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS

HERE = Path(__file__).parent
RUN_TIMEOUT_S = 1800
OURS = "splitserve"
PEERS = {"sglang": "SGLang", "sglang-compiled": "SGLang with torch.compile, on W1 alone", "vllm": "vLLM"}
# Each column's title and format.
COLUMNS = {name: (f"{name}, {each.unit}", ".3f" if name == "W1" else ",.0f") for name, each in WORKLOADS.items()} | {
    "first_token_s": ("First token, s", ".1f"),
    "pool_tokens": ("KV pool, tokens", ",.0f"),
}
DURATIONS = ("W1", "first_token_s")

Figures = dict[str, float]  # by column


class Occasion(NamedTuple):
    """Engines that ran one model back to back. Only their figures can be compared."""

    shape: str
    machine: str
    roofline: Figures
    results: dict[str, dict[str, Any]]  # by engine, as `run_engine.py` writes them

    def figures(self, engine: str) -> Figures:
        result = self.results[engine]
        return {
            name: result[name]["median"] if name in WORKLOADS else result[name] for name in COLUMNS if name in result
        }

    def ratios(self, peer: str) -> Figures:
        """Above 1 where Splitserve does better."""
        ours, theirs = self.figures(OURS), self.figures(peer)
        return {name: (ours[name] / value) ** (-1 if name in DURATIONS else 1) for name, value in theirs.items()}


def prepare_model(shape: str, folder: Path) -> Path:
    model_path = folder / shape
    if not (model_path / "config.json").exists():
        from model_folder import write_weights  # it takes seconds to import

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


def run_all(pythons: dict[str, str], shapes: Sequence[str], folder: Path, repeats: int) -> Iterator[Occasion]:
    # In a process of its own, so that this one never holds GPU memory.
    roofline = json.loads(subprocess.check_output([sys.executable, HERE / "roofline.py"], timeout=RUN_TIMEOUT_S))
    gpu, bytes_per_s, operations_per_s = roofline["rates"].values()
    machine = f"{gpu}, {bytes_per_s / 1e9:,.0f} GB/s, {operations_per_s / 1e12:,.0f} TFLOP/s"
    for shape in shapes:
        model_path = prepare_model(shape, folder)
        results = {engine: run_engine(python, engine, model_path, repeats) for engine, python in pythons.items()}
        yield Occasion(shape, machine, roofline[shape], results)


def table(occasions: Sequence[Occasion]) -> str:
    """Of one model's occasions, oldest first."""

    def row(title: str, figures: Figures, pattern: str = "") -> list[str]:
        return [
            title,
            *(format(figures[name], pattern or own) if name in figures else "" for name, (_, own) in COLUMNS.items()),
        ]

    latest = {engine: occasion for occasion in occasions for engine in occasion.results}
    ratios: list[Figures] = []
    rows = [[occasions[0].shape, *(title for title, _ in COLUMNS.values())], ["---"] * (len(COLUMNS) + 1)]
    for occasion in occasions:
        peers = [peer for peer in PEERS if latest.get(peer) is occasion]
        if not peers and occasion is not latest[OURS]:
            continue
        rows.append(row(f"roofline of {occasion.machine}", occasion.roofline))
        rows += [row(f"{each} {occasion.results[each]['version']}", occasion.figures(each)) for each in (OURS, *peers)]
        rows += [row(f"ratio to {peer}", occasion.ratios(peer), ".2f") for peer in peers]
        ratios += map(occasion.ratios, peers)
    if len(ratios) > 1:
        lowest = {name: min(each[name] for each in ratios if name in each) for name in set().union(*ratios)}
        rows.append(row("ratio to the best peer", lowest, ".2f"))
    return "\n".join("| " + " | ".join(cells) + " |" for cells in rows)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="where the made-up models are kept: 17 GB")
    parser.add_argument("--models", nargs="+", choices=COMPARED_SHAPES, default=list(COMPARED_SHAPES))
    for peer, title in PEERS.items():
        parser.add_argument(f"--{peer}", dest=peer, metavar="PYTHON", help=f"the interpreter that runs {title}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--record", type=Path, metavar="FILE", help="JSON lines of earlier runs, to which this is added"
    )
    arguments = parser.parse_args(argv)
    record: Path | None = arguments.record
    lines = record.read_text().splitlines() if record and record.exists() else []
    occasions = [Occasion(**json.loads(line)) for line in lines]
    if arguments.folder:
        pythons = {OURS: sys.executable} | {peer: python for peer in PEERS if (python := getattr(arguments, peer))}
        for occasion in run_all(pythons, arguments.models, arguments.folder, arguments.repeats):
            occasions.append(occasion)
            if record:
                with record.open("a") as file:
                    print(json.dumps(occasion._asdict()), file=file)
    elif not occasions:
        parser.error("give --folder to run the engines, or the --record of earlier runs")
    for shape in arguments.models:
        if of_shape := [occasion for occasion in occasions if occasion.shape == shape]:
            print(table(of_shape), end="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
