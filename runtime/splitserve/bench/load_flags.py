"""The flags that describe a load, and the experiment that they make."""

import argparse
import itertools
import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from splitserve.bench.client import Endpoint
from splitserve.bench.dataset import read_dataset
from splitserve.bench.experiment import Experiment
from splitserve.bench.figures import LATENCIES
from splitserve.bench.loads import Api, Conversation, Json, Shape, Span, as_prompt, made_up
from splitserve.bench.traffic import Arrivals, Pace
from splitserve.errors import OptionError
from splitserve.options.values import flag_of

MAX_COUNT = 10**6
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# The flags that only some loads take, with their defaults.
_LENGTHS: dict[str, Any] = {"prompt_tokens": Span(256, 256), "output_tokens": Span(128, 128)}
LOADS: dict[str, dict[str, Any]] = {
    "random": _LENGTHS,
    "shared-prefix": _LENGTHS | {"prefix_tokens": 1024, "prefixes": 4},
    "multi-turn": _LENGTHS | {"prefix_tokens": 0, "prefixes": 1, "turns": 4},
    "dataset": {},
}

Value = TypeVar("Value")


def add_load_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Returns their names in the namespace, where each is None unless it was given."""
    group = parser.add_argument_group("loads", "With --url, any of these offers a load instead of W1 to W3.")
    what, pace, add = group.add_mutually_exclusive_group(), group.add_mutually_exclusive_group(), group.add_argument
    flags = [
        what.add_argument("--load", choices=[name for name in LOADS if name != "dataset"], help="Default: random."),
        what.add_argument("--dataset", type=Path, metavar="FILE", help="JSON lines, each the body of a request."),
        pace.add_argument(
            "--rate", type=_listed(_rate), metavar="R,...", help="Arrivals per second. Default: inf, all at once."
        ),
        pace.add_argument("--concurrency", type=_listed(_count), metavar="N,...", help="Or keep so many open."),
        add("--arrivals", choices=["poisson", "even"], help="How --rate spaces them. Default: poisson."),
        add("--requests", type=_count, metavar="N", help="Arrivals in each run. Default: 100, or the file's lines."),
        add("--prompt-tokens", type=_span, metavar="N[-M]", help="Of each turn, besides a prefix. Default: 256."),
        add("--output-tokens", type=_span, metavar="N[-M]", help="Default: 128."),
        add("--prefix-tokens", type=_count, metavar="N", help="Default: 1024 for shared-prefix, none for multi-turn."),
        add("--prefixes", type=_count, metavar="N", help="How many. Default: 4 for shared-prefix, 1 for multi-turn."),
        add("--turns", type=_count, metavar="N", help="Requests in each arrival of multi-turn. Default: 4."),
        *(
            add(flag_of(f"slo_{name}"), type=_amount, metavar="MS", help=f"{title}: the most that counts as goodput.")
            for name, title in LATENCIES.items()
        ),
        add("--api", choices=["chat", "completions"], help="Default: chat, or what each line of the file suits."),
        add("--model-name", metavar="NAME", help="Default: the first that the server lists."),
        add("--extra-body", type=_object, metavar="JSON", help="Fields for every request. null leaves one out."),
        add("--timeout", type=_amount, metavar="SECONDS", help="For each request. Default: 600."),
        add("--seed", type=int, help="Repeats prompts and arrivals. Default: a new one."),
        add("--plot", type=_plot_path, metavar="FILE", help=f"Draw the results, as {', '.join(PLOT_SUFFIXES)}."),
    ]
    return [flag.dest for flag in flags]


def read_experiment(flags: argparse.Namespace, url: str, sampling: Json) -> Experiment:
    load = "dataset" if flags.dataset else flags.load or "random"
    given = {name: value for sizes in LOADS.values() for name in sizes if (value := getattr(flags, name)) is not None}
    if stray := given.keys() - LOADS[load].keys():
        chosen = "--dataset" if flags.dataset else f"--load {load}"
        raise OptionError(f"{flag_of(min(stray))} does not apply with {chosen}; see --help")
    if flags.prefixes and not (LOADS[load] | given)["prefix_tokens"]:
        raise OptionError("--prefixes needs --prefix-tokens")
    if flags.arrivals and not flags.rate:
        raise OptionError("--arrivals needs --rate")
    arrivals: Arrivals = flags.arrivals or "poisson"
    paces = [Pace(concurrency=count) for count in flags.concurrency or ()]
    paces = paces or [Pace(rate, arrivals=arrivals) for rate in flags.rate or [math.inf]]
    seed = secrets.randbits(31) if flags.seed is None else flags.seed
    settings = {"name": load, "api": flags.api, "arrivals": arrivals, "seed": seed, **LOADS[load], **given}
    source = _from_file if flags.dataset else _made_up
    count, warm_up, conversations = source(flags, settings, len(paces))
    overrides = flags.extra_body or {}
    return Experiment(
        Endpoint(url, os.environ.get("OPENAI_API_KEY"), flags.model_name, sampling, overrides, flags.timeout or 600),
        settings | {"requests": count, "dataset": flags.dataset and str(flags.dataset), "extra_body": overrides},
        warm_up,
        conversations,
        paces,
        {name: most for name in LATENCIES if (most := getattr(flags, f"slo_{name}")) is not None},
        flags.plot,
    )


Source = tuple[int, Json, Iterator[Sequence[Conversation]]]  # arrivals in a run, the untimed request, each run's


def _made_up(flags: argparse.Namespace, settings: Json, num_runs: int) -> Source:
    count, seed = flags.requests or 100, settings["seed"]
    api: Api = flags.api or "chat"
    sizes = [settings.get("prefix_tokens", 0), settings.get("prefixes", 1), settings.get("turns", 1)]
    shape = Shape(api, settings["prompt_tokens"], settings["output_tokens"], *sizes)
    runs = (list(itertools.islice(made_up(shape, seed, index), count)) for index in range(num_runs))
    return count, next(made_up(Shape(api, Span(8, 8), Span(2, 2)), seed, -1))[0], runs


def _from_file(flags: argparse.Namespace, settings: Json, num_runs: int) -> Source:
    """Each run goes on where the last one ended, so that a long file never meets its own prompts in a cache."""
    requests = read_dataset(flags.dataset, flags.api)
    count, lines = flags.requests or len(requests), itertools.cycle(requests)
    if count * num_runs > len(requests):
        print(f"{count * num_runs} requests come from {len(requests)} lines. A prefix cache will flatter the repeats.")
    runs = ([[request] for request in itertools.islice(lines, count)] for _ in range(num_runs))
    greeting = as_prompt("Hello", "chat" if "messages" in requests[0] else "completions")
    return count, greeting | {"max_tokens": 2}, runs


def _parse(text: str, convert: Callable[[str], Value], is_valid: Callable[[Value], bool], wanted: str) -> Value:
    try:
        if is_valid(value := convert(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")


def _count(text: str) -> int:
    return _parse(text, int, lambda count: 1 <= count <= MAX_COUNT, f"a whole number from 1 to {MAX_COUNT}")


def _rate(text: str) -> float:
    return _parse(text, float, lambda rate: rate > 0, "a number above 0, or inf")


def _amount(text: str) -> float:
    return _parse(text, float, lambda amount: 0 < amount < math.inf, "a number above 0")


def _span(text: str) -> Span:
    def convert(text: str) -> Span:
        low, dash, high = text.partition("-")
        return Span(int(low), int(high if dash else low))

    wanted = f"a length or a range such as 100-500, from 1 to {MAX_COUNT}"
    return _parse(text, convert, lambda span: 1 <= span.low <= span.high <= MAX_COUNT, wanted)


def _object(text: str) -> Json:
    fields: Json = _parse(text, msgspec.json.decode, lambda value: isinstance(value, dict), "a JSON object")
    if own := fields.keys() & {"prompt", "messages", "stream", "n"}:
        raise argparse.ArgumentTypeError(f"the measurement depends on `{min(own)}`, so it cannot be set")
    return fields


def _plot_path(text: str) -> Path:
    wanted = f"a file name that ends in one of {', '.join(PLOT_SUFFIXES)}"
    return _parse(text, Path, lambda path: path.suffix.lower() in PLOT_SUFFIXES, wanted)


def _listed(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    return lambda text: [parse(part) for part in text.split(",")]
