"""Offline engines for tiny models, of any number of ranks."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import splitserve
from splitserve.engine.process import EngineProcess

USUAL = {"device": "cpu", "context_length": 256, "max_running_requests": 8, "page_size": 4, "max_total_tokens": 2048}


@contextlib.contextmanager
def watching_ranks(faults=None):
    """Gives the processes that start meanwhile, in the order of their ranks. `faults` is for `faulty_rank_main`."""
    processes = []

    def start(*arguments, **settings):
        processes.append(EngineProcess(*arguments, **settings))
        return processes[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("splitserve.engine.group.EngineProcess", start))
        if faults:
            search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
            stack.enter_context(mock.patch("splitserve.engine.process.ENTRY_MODULE", "faulty_rank_main"))
            stack.enter_context(mock.patch.dict(os.environ, PYTHONPATH=search_path, RANK_FAULTS=json.dumps(faults)))
        yield processes


def small_engine(model_path, faults=None, **settings):
    """A `splitserve.Engine`, with its processes as `ranks`."""
    with watching_ranks(faults) as processes:
        engine = splitserve.Engine(model_path=str(model_path), **USUAL | settings)
    engine.ranks = processes
    return engine
