"""`splitserve serve` on a node other than 0. It runs its ranks, answers probes, and ends when node 0 says so."""

import contextlib
import logging
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from splitserve.distributed.notices import Beat, Failed, Leaving, NodeHello, Notice, Ready
from splitserve.distributed.wire import PeerLostError, Wire
from splitserve.engine.group import LocalRanks, secret_of, shared_settings
from splitserve.errors import StartupError
from splitserve.launch.command import write_line
from splitserve.launch.listener import Listener
from splitserve.options import ServeOptions

logger = logging.getLogger(__name__)

RETRY_INTERVAL_S = 0.5
MAX_SILENCE_S = 30.0
PROBE_TIMEOUT_S = 5.0


def serve_further_node(options: ServeOptions, listener: Listener) -> None:
    is_ready = threading.Event()
    _answer_probes(listener, is_ready)
    write_line(f"Listening on {listener.url}", sys.stdout)
    wire = _join(options)

    def tell(notice: Notice) -> None:
        with contextlib.suppress(PeerLostError):
            wire.send(notice)

    def leave(*_: object) -> None:
        logger.info("Node 0 now drains the worker; a second signal ends it at once")
        _on_stop_signals(signal.default_int_handler)
        threading.Thread(target=tell, args=(Leaving(),), daemon=True).start()

    ranks = LocalRanks(options, wire.socket.getpeername()[:2], True, lambda cause: tell(Failed(cause)))
    try:
        _on_stop_signals(leave)
        while not isinstance(notice := _hear(wire), Leaving):
            if isinstance(notice, Ready):
                logger.info("All ranks are ready. Node 0 takes the requests")
                is_ready.set()
    except PeerLostError as error:
        raise StartupError(f"node 0 has gone, and with it {options.parallel.name_of(0)}: {error}") from None
    finally:
        is_ready.clear()
        ranks.stop()


def _join(options: ServeOptions) -> Wire:
    """Node 0 may come later, and so may its name."""
    shape, secret = options.parallel, secret_of(options)
    deadline_s = time.monotonic() + shape.dist_timeout
    logger.info("Looking for node 0 at %s", shape.dist_init_addr)
    while True:
        try:
            wire = Wire.connect(shape.meeting_point, secret)
            wire.socket.settimeout(MAX_SILENCE_S)
            wire.send(NodeHello(shape.node_rank, shared_settings(options)))
            if not isinstance(_hear(wire), Leaving):
                return wire
        except PeerLostError as error:
            if time.monotonic() > deadline_s:
                limit = f"--dist-timeout ({shape.dist_timeout:g} s)"
                raise StartupError(f"node 0 did not answer at {shape.dist_init_addr} in {limit}: {error}") from None
        time.sleep(RETRY_INTERVAL_S)


def _hear(wire: Wire) -> Notice:
    notice: Notice = wire.receive(Beat | Ready | Failed | Leaving)
    if isinstance(notice, Failed):
        raise StartupError(notice.cause)
    return notice


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _answer_probes(listener: Listener, is_ready: threading.Event) -> None:
    class Probe(BaseHTTPRequestHandler):
        timeout = PROBE_TIMEOUT_S

        def do_GET(self) -> None:
            code = {"/health": 200, "/ready": 200 if is_ready.is_set() else 503}.get(self.path, 404)
            body = {503: b"the ranks are loading\n", 404: b"only node 0 takes requests\n"}.get(code, b"")
            self.send_response(code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, format: str, *arguments: object) -> None:
            logger.debug(format, *arguments)

    server = ThreadingHTTPServer(listener.socket.getsockname()[:2], Probe, bind_and_activate=False)
    server.socket.close()
    server.socket = listener.socket
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
