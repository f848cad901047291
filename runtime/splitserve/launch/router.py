"""`splitserve router`: the same API as `serve`, over workers in other processes."""

import argparse
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from splitserve.errors import OptionError
from splitserve.launch.command import hide_torch, run_command
from splitserve.launch.flags import OptionParser
from splitserve.launch.listener import Listener
from splitserve.logs import configure_logging
from splitserve.options import RouterOptions, from_mapping
from splitserve.protocol.service import ServiceState
from splitserve.routing.discovery import WorkerHint, fixed_workers, is_worker_url, watch_file

COMMAND = "splitserve router"


def main(argv: Sequence[str]) -> int:
    return run_command(COMMAND, lambda: _route(argv))


def build_parser() -> OptionParser:
    parser = OptionParser(COMMAND, "Serve the API over several workers.", RouterOptions)
    add = parser.add_argument_group("workers").add_argument
    add(
        "--prefill",
        nargs="+",
        action="append",
        metavar=("URL", "PORT"),
        help="A prefill worker's URL, then its bootstrap port if that differs from what it reports. Repeatable.",
    )
    add("--decode", action="append", metavar="URL", help="A decode worker's URL. Repeatable.")
    add("--worker-urls", nargs="+", metavar="URL", help="The URLs of workers of any role.")
    add(
        "--service-file",
        type=Path,
        metavar="PATH",
        help="A JSON file that lists the workers, read again as it changes.",
    )
    add("--kubernetes-service", metavar="NAME", help="The InferenceService whose pods are the workers.")
    add("--kubernetes-namespace", metavar="NAME", help="That service's namespace.")
    return parser


def _route(argv: Sequence[str]) -> None:
    parser = build_parser()
    flags, values = parser.read(argv)
    options = from_mapping(RouterOptions, values)
    hints = _named_workers(flags)
    states = _worker_source(flags, list(hints))
    configure_logging(options.log)
    parser.warn_about(values)
    listener = Listener.open(options.http)
    hide_torch()
    # Imported only now, so that a wrong flag is refused at once.
    from splitserve.launch.http_server import serve_http
    from splitserve.launch.sites import RouterSite

    serve_http(listener, lambda: RouterSite(listener, options, states, hints), options.http)


def _named_workers(flags: argparse.Namespace) -> dict[str, WorkerHint]:
    named = [("--prefill", url, WorkerHint("prefill", _bootstrap_port(rest))) for url, *rest in flags.prefill or ()]
    named += [("--decode", url, WorkerHint("decode")) for url in flags.decode or ()]
    named += [("--worker-urls", url, WorkerHint()) for url in flags.worker_urls or ()]
    hints = {}
    for flag, url, hint in named:
        if not is_worker_url(url):
            raise OptionError(f"{flag}: {url!r} is not a URL like http://host:port")
        if url.rstrip("/") in hints:
            raise OptionError(f"{flag}: {url} is given twice")
        hints[url.rstrip("/")] = hint
    return hints


def _bootstrap_port(words: list[str]) -> int | None:
    match words:
        case [] | ["none"]:
            return None
        case [port] if port.isdecimal() and len(port) <= 5 and 0 < int(port) <= 65535:
            return int(port)
    raise OptionError(f"--prefill: {' '.join(words)!r} is not a port; repeat --prefill for each worker")


def _worker_source(flags: argparse.Namespace, urls: list[str]) -> AsyncIterator[ServiceState]:
    if sum(map(bool, (urls, flags.service_file, flags.kubernetes_service))) != 1:
        raise OptionError(
            "give one source of workers: --prefill and --decode, --worker-urls, --service-file or --kubernetes-service"
        )
    if bool(flags.kubernetes_service) != bool(flags.kubernetes_namespace):
        raise OptionError("--kubernetes-service and --kubernetes-namespace go together")
    if flags.kubernetes_service:
        from splitserve.routing.kubernetes import watch_service  # its client library is slow to import

        return watch_service(flags.kubernetes_namespace, flags.kubernetes_service)
    return watch_file(flags.service_file) if flags.service_file else fixed_workers(urls)
