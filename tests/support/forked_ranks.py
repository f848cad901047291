"""Engines whose processes are forked from one that has the libraries loaded, which spares each several seconds."""

import contextlib
import functools
import multiprocessing
import os
import socket
import subprocess
import threading
from types import SimpleNamespace
from unittest import mock

import splitserve

PRELOADED = [
    *("splitserve.engine.assembly", "splitserve.runner.ranks.startup", "transformers.modeling_utils", "forked_ranks"),
]
USUAL = {"device": "cpu", "context_length": 256, "max_running_requests": 8, "page_size": 4, "max_total_tokens": 2048}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


def _run(lifeline, parent_pid, prepare):
    from splitserve.engine.main import main

    os.getppid = lambda: parent_pid  # the lifeline alone ties it to the test
    if prepare is not None:
        prepare()
    main(lifeline.detach())


def hanging_in(target):
    return functools.partial(_patch, target, new=_hang)


def patching(target, **behaviour):
    return functools.partial(_patch, target, **behaviour)


def logging_to(path):
    return functools.partial(_log_to, path)


def _patch(target, **behaviour):
    mock.patch(target, **behaviour).start()


def _hang(*arguments):
    threading.Event().wait()


def _log_to(path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 2)


class _Child:
    """As much of a `Popen` as an `EngineProcess` uses."""

    def __init__(self, descriptor, prepare):
        with socket.socket(fileno=os.dup(descriptor)) as lifeline:
            self._process = _context.Process(target=_run, args=(lifeline, os.getpid(), prepare), daemon=True)
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("rank", timeout)


@contextlib.contextmanager
def forking(prepare=None):
    """Gives the children, in the order of their ranks. `prepare` maps ranks to what they call first, from above."""
    children = []

    def fork(command, stdin, pass_fds):
        children.append(_Child(pass_fds[0], (prepare or {}).get(len(children))))
        return children[-1]

    launcher = SimpleNamespace(**vars(subprocess) | {"Popen": fork})
    search_path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))  # noqa: PTH120
    with (
        mock.patch("splitserve.engine.process.subprocess", launcher),
        mock.patch.dict(os.environ, PYTHONPATH=search_path),
    ):
        yield children


def forked_engine(model_path, prepare=None, **settings):
    """A `splitserve.Engine`, with its processes as `ranks`."""
    with forking(prepare) as children:
        engine = splitserve.Engine(model_path=str(model_path), **USUAL | settings)
    engine.ranks = children
    return engine
