"""The sandbox's process. It loads a backend once, and then forks for each socket that the engine hands it."""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading
import warnings
from typing import NoReturn

import msgspec
import psutil

from splitserve.guidance.backends import create_backend
from splitserve.guidance.errors import GuideError
from splitserve.guidance.formats import read_format
from splitserve.guidance.matching import TokenMasks, load_grammar, marker_ids_of
from splitserve.guidance.sandbox_wire import LENGTH, Compiled, Failed, Job, Setup, Started, frame
from splitserve.guidance.vocabulary import read_vocabulary

MAX_MEMORY_BYTES = 2**30  # of one compilation
STACK_BYTES = 2**20  # less than the engine's threads have, so that a deep recursion overflows here first
MAX_MESSAGE_CHARS = 500


class Trials:
    def __init__(self, setup: Setup) -> None:
        self.vocabulary = read_vocabulary(setup.tokenizer_files, setup.vocab_size, setup.end_ids)
        self._backend = create_backend(setup.options, self.vocabulary)
        self._masks = TokenMasks(self.vocabulary)

    def run(self, job: Job) -> Compiled:
        """Goes as far as the first mask, so that all the work which the engine repeats is known to end."""
        resting_bytes = psutil.Process().memory_info().vms
        with contextlib.suppress(ValueError):  # the limit is lower already, or this is macOS
            resource.setrlimit(resource.RLIMIT_AS, (resting_bytes + MAX_MEMORY_BYTES,) * 2)
        signal.setitimer(signal.ITIMER_PROF, job.max_cpu_s)  # the signal has no handler, so it ends the process
        root = read_format(job.grammar)
        text, marker_ids = self._backend.compile(root), marker_ids_of(root, self.vocabulary)
        grammar = load_grammar(self._backend, self._masks, text, marker_ids)
        grammar.start().fill_mask(self._masks.of(()))
        return Compiled(text, marker_ids, max(psutil.Process().memory_info().vms - resting_bytes, len(text)))


def main(control: socket.socket, setup: Setup) -> NoReturn:
    threading.Thread(target=_follow_engine, daemon=True).start()
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside that thread, which holds no lock
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork has to be waited for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        trials = Trials(setup)
    except Exception as error:
        control.sendall(frame(Failed(_describe(error))))
        os._exit(1)
    gc.freeze()  # a collection in a fork would copy every page
    control.sendall(frame(Started(trials.vocabulary)))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                control.close()
                _serve(trials, connection)
    _end_all()


def _serve(trials: Trials, connection: socket.socket) -> NoReturn:
    try:
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # to nowhere: the libraries' warnings quote the grammar
        stream = connection.makefile("rb")
        job = msgspec.msgpack.decode(stream.read(*LENGTH.unpack(stream.read(LENGTH.size))), type=Job)
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=_answer, args=(trials, job, connection)).start()
        connection.recv(1)  # returns when the engine hangs up
    finally:
        os._exit(0)


def _answer(trials: Trials, job: Job, connection: socket.socket) -> NoReturn:
    try:
        connection.sendall(frame(trials.run(job)))
    except Exception as error:
        connection.sendall(frame(Failed(_describe(error))))
    finally:
        os._exit(0)


def _describe(error: Exception) -> str:
    return (str(error) if isinstance(error, GuideError) else f"{type(error).__name__}: {error}")[:MAX_MESSAGE_CHARS]


def _follow_engine() -> NoReturn:
    """Standard input closes when the engine ends, however it does."""
    os.read(0, 1)
    _end_all()


def _end_all() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a group of its own, which its forks are in
    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=Setup))
