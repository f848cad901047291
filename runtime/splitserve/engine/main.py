"""The entry point of an engine's process, and the ways in which that process ends."""

import contextlib
import gc
import logging
import os
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from splitserve.distributed.member import Member
from splitserve.distributed.wire import PeerLostError
from splitserve.engine.lifeline import Launch, Report, encode_line
from splitserve.errors import StartupError
from splitserve.logs import configure_logging
from splitserve.open_files import allow_many_connections
from splitserve.progress import stage
from splitserve.protocol.secret import ClusterSecret

logger = logging.getLogger("splitserve.engine")

PARENT_CHECK_INTERVAL_S = 1.0
VERDICT_TIMEOUT_S = 5.0


def main(lifeline_fd: int) -> NoReturn:
    # A signal to the whole process group is for the parent, which lets the streams finish first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lifeline = socket.socket(fileno=lifeline_fd)
    lifeline.set_inheritable(False)
    launch = msgspec.json.decode(lifeline.makefile("rb").readline(), type=Launch)
    Life(lifeline, launch).run()


class Life:
    def __init__(self, lifeline: socket.socket, launch: Launch) -> None:
        self._lifeline, self._launch = lifeline, launch
        self._member: Member | None = None
        self._on_stop = contextlib.ExitStack()
        self._leaving = threading.Lock()

    def run(self) -> NoReturn:
        launch = self._launch
        threading.Thread(target=self._follow_parent, name="lifeline", daemon=True).start()
        threading.excepthook = lambda failure: self._crash(failure.exc_value)
        configure_logging(launch.options.log, "engine" if launch.hub is None else f"rank {launch.rank}")
        allow_many_connections()
        try:
            work, engine_port = self._start()
        except Exception as error:
            logger.debug("The engine could not start", exc_info=True)
            self._lifeline.sendall(encode_line(Report(error=_describe(error))))
            self._fail(error, _describe(error))
        if self._member is None:
            self._lifeline.sendall(encode_line(Report(engine_port)))
        else:
            self._member.report_ready(engine_port)
        try:
            work()
        except Exception as error:
            self._crash(error)

    def _start(self) -> tuple[Callable[[], NoReturn], int | None]:
        launch, options = self._launch, self._launch.options
        if launch.hub is not None:
            secret = ClusterSecret.load(options.cluster.cluster_secret_file)
            self._member = Member(options.parallel, launch.rank, launch.hub, secret, self._leave)
        gc.disable()  # the imports make many objects and hardly any garbage
        # Imported late, so that signals are ignored and the parent is watched during the seconds that torch takes.
        with stage("Importing the libraries"):
            from splitserve.runner.device import wake_gpu

            wake_gpu(options.runner)
            from splitserve.engine.assembly import assemble

        # A full collection would otherwise walk all of torch's objects.
        gc.freeze()
        gc.enable()
        started = assemble(launch, self._member, self._on_stop)
        gc.collect()
        gc.freeze()  # nor should a step wait for a walk through the model's
        return started

    def _follow_parent(self) -> NoReturn:
        """The lifeline closes when the parent dies, unless a fork of that holds it open. Hence the second check."""
        selector = selectors.DefaultSelector()
        selector.register(self._lifeline, selectors.EVENT_READ)
        while os.getppid() == self._launch.parent_pid and not selector.select(PARENT_CHECK_INTERVAL_S):
            pass
        self._leave()

    def _leave(self) -> NoReturn:
        with self._leaving:
            self._on_stop.close()
            self._exit(0)

    def _crash(self, error: BaseException | None) -> NoReturn:
        """An engine that has lost any of its threads ends, so that its requests resume elsewhere."""
        if not isinstance(error, PeerLostError):
            logger.critical("The engine failed", exc_info=error)
        self._fail(error, f"{type(error).__name__}: {error}")

    def _fail(self, error: BaseException | None, cause: str) -> NoReturn:
        """The hub ends all ranks. Until it has, this one stays, so that the others do not fail in its wake."""
        if self._member is not None:
            if isinstance(error, PeerLostError):
                time.sleep(VERDICT_TIMEOUT_S)
            self._member.report_failure(cause)
            time.sleep(VERDICT_TIMEOUT_S)
        self._exit(1)

    def _exit(self, code: int) -> NoReturn:
        """An engine has nothing to save, and an orderly exit could wait for good on a step or on the device."""
        shutil.rmtree(self._launch.folder, ignore_errors=True)
        os._exit(code)


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())
    if isinstance(error, StartupError):
        return message
    return f"the engine could not start: {type(error).__name__}: {message} (--log-level debug shows where)"


if __name__ == "__main__":
    main(int(sys.argv[1]))
