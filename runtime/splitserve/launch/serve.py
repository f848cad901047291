"""`splitserve serve`: one model, behind HTTP and open to routers."""

from collections.abc import Sequence

from splitserve.engine.group import start_engines
from splitserve.launch.command import hide_torch, run_command
from splitserve.launch.flags import OptionParser
from splitserve.launch.listener import Listener
from splitserve.logs import configure_logging
from splitserve.options import ServeOptions, from_mapping

COMMAND = "splitserve serve"


def main(argv: Sequence[str]) -> int:
    return run_command(COMMAND, lambda: _serve(argv))


def build_parser() -> OptionParser:
    return OptionParser(COMMAND, "Serve one model, alone or as a router's worker.", ServeOptions)


def _serve(argv: Sequence[str]) -> None:
    parser = build_parser()
    _, values = parser.read(argv)
    options = from_mapping(ServeOptions, values)
    configure_logging(options.log)
    parser.warn_about(values)
    listener = Listener.open(options.http)
    if options.parallel.node_rank:
        from splitserve.launch.further_node import serve_further_node

        serve_further_node(options, listener)
        return
    engines = start_engines(options, serve_peers=True)
    try:
        hide_torch()
        # Imported only now, so that the second they take passes while the engine starts.
        from splitserve.launch.http_server import serve_http
        from splitserve.launch.sites import WorkerSite

        serve_http(listener, lambda: WorkerSite(listener, engines, options), options.http)
    finally:
        engines.stop()
