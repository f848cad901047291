"""`splitserve bench`: the workloads, on an engine of its own or against a server, and loads for any server."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from splitserve.bench.experiment import run_experiment
from splitserve.bench.load_flags import add_load_flags, read_experiment
from splitserve.bench.server_target import ServerTarget
from splitserve.bench.shapes import SHAPES, write_config
from splitserve.bench.workloads import WORKLOADS, EngineTarget, Target, WrongLengthError, measure
from splitserve.credentials import hide_credentials
from splitserve.errors import OptionError, StartupError
from splitserve.launch.command import FlagParser, run_command
from splitserve.options import ServeOptions, add_flags
from splitserve.options.values import flag_of
from splitserve.version import __version__

REPORT_VERSION = 1


def main(argv: Sequence[str]) -> int:
    return run_command("splitserve bench", lambda: _bench(argv))


def _parser() -> argparse.ArgumentParser:
    parser = FlagParser(
        prog="splitserve bench",
        description="Measure latency (W1), throughput (W2) and prefill (W3), or put a load on any OpenAI-style server.",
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
    parser.add_argument("--workloads", help=f"Default: {','.join(WORKLOADS)}.")
    parser.add_argument("--repeats", type=int, help="Timed runs after one untimed run. Default: 3.")
    parser.add_argument("--temperature", type=float, default=0.0, help="Default: 0, which is greedy.")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to this file.")
    return parser


def _bench(argv: Sequence[str]) -> None:
    parser = _parser()
    load_flags = add_load_flags(parser)
    arguments, engine_flags = parser.parse_known_args(argv)
    if arguments.url is not None:
        if not arguments.url.startswith(("http://", "https://")):
            raise OptionError(f"--url: {hide_credentials(arguments.url)!r} must start with http:// or https://")
        if engine_flags:
            raise OptionError(f"{engine_flags[0]} does not apply with --url; see --help")
    sampling = {
        name: value for name in ("temperature", "top_p", "top_k") if (value := getattr(arguments, name)) is not None
    }
    target = hide_credentials(arguments.url) if arguments.url else arguments.model
    report = {"version": REPORT_VERSION, "splitserve": __version__, "target": target}
    report |= {"sampling": sampling, "flags": engine_flags}
    if given := [name for name in load_flags if getattr(arguments, name) is not None]:
        _offer_load(arguments, flag_of(given[0]), sampling, report)
    else:
        _measure_workloads(arguments, engine_flags, sampling, report)


def _offer_load(arguments: argparse.Namespace, flag: str, sampling: dict[str, Any], report: dict[str, Any]) -> None:
    if not arguments.url:
        raise OptionError(f"{flag} needs --url; start the model with `splitserve serve`")
    if arguments.workloads is not None or arguments.repeats is not None:
        raise OptionError(f"--workloads and --repeats do not apply with {flag}; see --help")
    experiment = read_experiment(arguments, _root_of(arguments.url), sampling)
    _write(report, arguments.json)  # a path that cannot be written should fail before the runs
    logging.basicConfig(format="%(message)s")
    logging.getLogger("splitserve.progress").setLevel(logging.INFO)
    run_experiment(experiment, lambda results: _write(report | results, arguments.json))


def _root_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _measure_workloads(
    arguments: argparse.Namespace, engine_flags: list[str], sampling: dict[str, Any], report: dict[str, Any]
) -> None:
    names = list(WORKLOADS) if arguments.workloads is None else arguments.workloads.upper().split(",")
    num_runs = 3 if arguments.repeats is None else arguments.repeats
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise OptionError(f"--workloads: {unknown[0]!r} is none of {', '.join(WORKLOADS)}")
    if num_runs < 1:
        raise OptionError(f"--repeats: {num_runs} must be at least 1")
    _write(report, arguments.json)  # a path that cannot be written should fail before the runs
    with _target(arguments, engine_flags, sampling, report) as target:
        for name in names:
            workload = WORKLOADS[name]
            try:
                result = measure(workload, target, num_runs)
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
        yield ServerTarget(_root_of(arguments.url), os.environ.get("OPENAI_API_KEY"), sampling)
        return
    from splitserve.launch.offline import Engine  # slow to import, and of no use against a URL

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
