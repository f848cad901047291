"""`splitserve bench`: the workloads, on an engine of its own or against a server."""

import argparse
import contextlib
import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from splitserve.bench.server_target import ServerTarget
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS, EngineTarget, Target, WrongLengthError, measure
from splitserve.errors import OptionError, StartupError
from splitserve.launch.command import FlagParser, run_command
from splitserve.launch.offline import Engine
from splitserve.options import ServeOptions, add_flags
from splitserve.version import __version__

REPORT_VERSION = 1


def main(argv: Sequence[str]) -> int:
    return run_command("splitserve bench", lambda: _bench(argv))


def _parser() -> argparse.ArgumentParser:
    parser = FlagParser(
        prog="splitserve bench",
        description="Measure latency (W1), throughput (W2) and prefill (W3).",
        epilog="With --model, the engine flags of `splitserve serve` apply too.",
        allow_abbrev=False,
    )
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "--model",
        "--model-path",
        help=f"A folder, a hub repository, or a shape with dummy weights: {', '.join(SHAPES)}.",
    )
    target.add_argument("--url", help="A running server or router. Its key is read from OPENAI_API_KEY.")
    parser.add_argument("--workloads", default=",".join(WORKLOADS), help="Default: %(default)s.")
    parser.add_argument("--repeats", type=int, default=3, help="Timed runs after one untimed run. Default: 3.")
    parser.add_argument("--temperature", type=float, default=0.0, help="Default: 0, which is greedy.")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to this file.")
    return parser


def _bench(argv: Sequence[str]) -> None:
    arguments, engine_flags = _parser().parse_known_args(argv)
    names = arguments.workloads.upper().split(",")
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise OptionError(f"--workloads: {unknown[0]!r} is none of {', '.join(WORKLOADS)}")
    if arguments.repeats < 1:
        raise OptionError(f"--repeats: {arguments.repeats} must be at least 1")
    if arguments.url and engine_flags:
        raise OptionError(f"{engine_flags[0]} does not apply with --url; see --help")
    sampling = {
        name: value for name in ("temperature", "top_p", "top_k") if (value := getattr(arguments, name)) is not None
    }
    report = {"version": REPORT_VERSION, "splitserve": __version__, "target": arguments.url or arguments.model}
    report |= {"sampling": sampling, "flags": engine_flags}
    _write(report, arguments.json)  # a path that cannot be written should fail before the runs
    with _target(arguments, engine_flags, sampling, report) as target:
        for name in names:
            workload = WORKLOADS[name]
            try:
                result = measure(workload, target, arguments.repeats)
            except (WrongLengthError, ValueError) as error:
                raise StartupError(f"{name}: {error}") from None
            runs = ", ".join(map(_figure, result.runs))
            print(f"{name} {workload.title}: {_figure(result.median)} {result.unit} (runs: {runs})", flush=True)
            report[name] = dataclasses.asdict(result)
            _write(report, arguments.json)


@contextlib.contextmanager
def _target(
    arguments: argparse.Namespace, engine_flags: list[str], sampling: dict[str, Any], report: dict[str, Any]
) -> Iterator[Target]:
    if arguments.url:
        if not arguments.url.startswith(("http://", "https://")):
            raise OptionError(f"--url: {arguments.url!r} must start with http:// or https://")
        yield ServerTarget(arguments.url, os.environ.get("OPENAI_API_KEY"), sampling)
        return
    parser = FlagParser()
    add_flags(parser, ServeOptions)
    options = {"model_path": arguments.model, "skip_tokenizer_init": True} | vars(parser.parse_args(engine_flags))
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            write_config(arguments.model, Path(folder))
            options |= {"model_path": folder, "load_format": "dummy"}
        start = time.perf_counter()
        with Engine(**options) as engine:
            target = EngineTarget(engine, sampling)
            target.generate([[1] * 16], [1])
            report["first_token_s"] = time.perf_counter() - start
            report["max_total_num_tokens"] = engine.get_server_info()["max_total_num_tokens"]
            yield target


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3f}"


def _write(report: dict[str, Any], path: Path | None) -> None:
    if path is None:
        return
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise OptionError(f"--json: cannot write {path}: {error.strerror}") from None
