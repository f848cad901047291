"""A load at each of its paces, one run after the other, with the results printed, saved and drawn as they come."""

import asyncio
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from splitserve.bench.client import Client, Endpoint, Exchange, connect
from splitserve.bench.figures import Run, Targets, summarize
from splitserve.bench.loads import Conversation, Json
from splitserve.bench.printout import describe_run, describe_sweep
from splitserve.bench.traffic import Pace, offer
from splitserve.errors import OptionError, StartupError
from splitserve.open_files import allow_many_connections
from splitserve.progress import stage


@dataclass(frozen=True)
class Experiment:
    endpoint: Endpoint
    settings: Json  # of the load, as the report shows them
    warm_up: Json
    conversations: Iterator[Sequence[Conversation]]  # of each run
    paces: Sequence[Pace]
    targets: Targets
    plot_path: Path | None


def run_experiment(experiment: Experiment, save: Callable[[Json], None]) -> None:
    """`save` gets all results so far after each run. Raises in the end if any request has failed."""
    if experiment.plot_path is not None:
        _check_plotting(experiment.plot_path)
    allow_many_connections()
    runs: list[Run] = []
    for pace, conversations in zip(experiment.paces, experiment.conversations, strict=True):
        # Not uvloop, whose clock counts whole milliseconds.
        model, run = asyncio.run(_run(experiment, pace, conversations))
        runs.append(run)
        print(describe_run(run), flush=True)
        described = {"model": model, "load": experiment.settings, "targets": experiment.targets}
        save(described | {"runs": [dataclasses.asdict(each) for each in runs]})
        if experiment.plot_path is not None:
            _plot(experiment.plot_path, f"{model}, {experiment.settings['name']}", runs, experiment.targets)
    if len(runs) > 1:
        print(describe_sweep(runs), flush=True)
    if num_failed := sum(run.num_failed for run in runs):
        raise StartupError(f"{num_failed} of {sum(run.num_requests for run in runs)} requests failed")


async def _run(experiment: Experiment, pace: Pace, conversations: Sequence[Conversation]) -> tuple[str, Run]:
    """Each run has connections of its own, so none inherits those that another has opened."""
    async with connect(experiment.endpoint) as client:
        await _warm_up(client, experiment.warm_up)
        with stage(f"Requests, {pace.label}", sum(map(len, conversations))) as progress:
            traffic = await offer(client, conversations, pace, experiment.settings["seed"], progress.advance)
    return client.model, summarize(traffic, pace, experiment.targets)


async def _warm_up(client: Client, request: Json) -> None:
    exchange = Exchange()
    await client.ask(request, exchange)
    if exchange.error is None:
        return
    advice = ""
    if "ignore_eos" in exchange.error:
        advice = """; leave that field out with --extra-body '{"ignore_eos": null}'"""
    elif "template" in exchange.error or exchange.error.startswith("answered 404"):
        advice = "; check --url, --api and --model-name"
    raise StartupError(f"the untimed first request failed: {exchange.error}{advice}")


def _check_plotting(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib, which the extra `plot` brings: pip install matplotlib")
    if not path.parent.is_dir():
        raise OptionError(f"--plot: cannot write {path}: {path.parent} is not a folder")


def _plot(path: Path, title: str, runs: Sequence[Run], targets: Targets) -> None:
    from splitserve.bench.plot import write_plot

    try:
        write_plot(path, title, runs, targets)
    except OSError as error:
        raise OptionError(f"--plot: cannot write {path}: {error.strerror}") from None
