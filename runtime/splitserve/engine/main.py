"""The entry point of an engine's process, and the ways in which that process ends."""

import contextlib
import gc
import logging
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
import threading
from typing import NoReturn

import msgspec

from splitserve.engine.lifeline import Launch, Report, encode_line
from splitserve.errors import StartupError
from splitserve.logs import configure_logging
from splitserve.progress import stage

logger = logging.getLogger("splitserve.engine")

PARENT_CHECK_INTERVAL_S = 1.0


def main(lifeline_fd: int) -> NoReturn:
    # A signal to the whole process group is for the parent, which lets the streams finish first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lifeline = socket.socket(fileno=lifeline_fd)
    lifeline.set_inheritable(False)
    launch = msgspec.json.decode(lifeline.makefile("rb").readline(), type=Launch)
    on_stop = contextlib.ExitStack()
    threading.Thread(target=_follow_parent, args=(lifeline, launch, on_stop), name="lifeline", daemon=True).start()
    threading.excepthook = lambda failure: _crash(launch, failure.exc_value)
    configure_logging(launch.options.log, "engine")
    _allow_many_connections()
    try:
        _serve(lifeline, launch, on_stop)
    except Exception as error:
        _crash(launch, error)


def _serve(lifeline: socket.socket, launch: Launch, on_stop: contextlib.ExitStack) -> NoReturn:
    gc.disable()  # the imports make many objects and hardly any garbage
    try:
        # Imported late, so that signals are ignored and the parent is watched during the seconds that torch takes.
        with stage("Importing the libraries"):
            from splitserve.runner.device import wake_gpu

            wake_gpu(launch.options.runner)
            from splitserve.engine.assembly import assemble

        # A full collection would otherwise walk all of torch's objects.
        gc.freeze()
        gc.enable()
        loop, engine_port = assemble(launch, on_stop)
    except Exception as error:
        logger.debug("The engine could not start", exc_info=True)
        lifeline.sendall(encode_line(Report(error=_describe(error))))
        _exit(launch, 1)
    gc.collect()
    gc.freeze()  # nor should a step wait for a walk through the model's
    lifeline.sendall(encode_line(Report(engine_port)))
    loop.run()


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())
    if isinstance(error, StartupError):
        return message
    return f"the engine could not start: {type(error).__name__}: {message} (--log-level debug shows where)"


def _follow_parent(lifeline: socket.socket, launch: Launch, on_stop: contextlib.ExitStack) -> NoReturn:
    """The lifeline closes when the parent dies, unless a fork of the parent holds it open. Hence the second check."""
    selector = selectors.DefaultSelector()
    selector.register(lifeline, selectors.EVENT_READ)
    while os.getppid() == launch.parent_pid and not selector.select(PARENT_CHECK_INTERVAL_S):
        pass
    on_stop.close()
    _exit(launch, 0)


def _allow_many_connections() -> None:
    """Each handoff has a connection for as long as it is queued, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _crash(launch: Launch, error: BaseException | None) -> NoReturn:
    """An engine that has lost any of its threads ends, so that its requests resume elsewhere."""
    logger.critical("The engine failed", exc_info=error)
    _exit(launch, 1)


def _exit(launch: Launch, code: int) -> NoReturn:
    """An engine has nothing to save, and an orderly exit could wait for good on a step or on the device."""
    shutil.rmtree(launch.folder, ignore_errors=True)
    os._exit(code)


if __name__ == "__main__":
    main(int(sys.argv[1]))
