"""A process that has imported what a server or an engine needs, and whose forks stand in for `python -c` and `-m`.

Usage: nursery.py KIND LISTENER_FD. It ends when its standard input closes.
Each connection brings an order and its descriptors. It is answered with the process id, and later the exit code.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import types

import warm_start

MAX_ORDER_BYTES = 2**18
MAX_DESCRIPTORS = 64
# Libraries import these with the first route, connection or tokenizer.
LATE_IN_FRONTENDS = (
    "anyio._backends._asyncio",
    "httpcore",
    "pydantic.v1",
    "transformers.models.llama.configuration_llama",
    "uvicorn.protocols.http.httptools_impl",
)
# Vision towers and T5 bring in most of transformers, and an outline of a model brings in sympy.
SLOW_FOR_SOME_ENGINES = (
    "splitserve.guidance.llguidance_backend",
    "transformers.models.llama.configuration_llama",
    "transformers.models.t5.modeling_t5",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "torch.fx.experimental.symbolic_shapes",
)


def import_frontend():
    importlib.import_module("splitserve.launch.command").hide_torch()
    for name in ("serve", "router", "http_server", "sites"):
        importlib.import_module(f"splitserve.launch.{name}")
    importlib.import_module("splitserve.frontend.tokenizer").import_auto_tokenizer()
    for name in LATE_IN_FRONTENDS:
        importlib.import_module(name)


def import_engine():
    for module in pkgutil.iter_modules(importlib.import_module("splitserve.engine").__path__):
        importlib.import_module(f"splitserve.engine.{module.name}")
    importlib.import_module("splitserve.runner.ranks.startup")
    importlib.import_module("splitserve.loading.validators").import_validators_alone()
    with importlib.import_module("splitserve.quiet").quiet_import():
        for name in SLOW_FOR_SOME_ENGINES:
            importlib.import_module(name)
    # Each fork imports these anew, since the fake engine must first replace the runner.
    for name in [name for name in sys.modules if name.startswith("splitserve.engine")]:
        del sys.modules[name]


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def fork_for_each_connection(listener):
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, reap)
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def fork_under_watch(connection):
    """Returns only in the fork. Its parent stays behind to report its end."""
    if not (pid := os.fork()):
        return
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(OSError):  # its starter has ended too
        connection.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        connection.recv(1)  # like a child, it keeps its id until its starter has heard of its end
    os.waitpid(pid, 0)
    os._exit(0)


def take_order(connection):
    """Gives this process all that a new one would have been started with, and returns its command."""
    with connection:
        message, received, _, _ = socket.recv_fds(connection, MAX_ORDER_BYTES, MAX_DESCRIPTORS)
        order = json.loads(message)
        os.setpgid(0, order["group"])
        connection.send(b"%d" % os.getpid())
    # First out of the way, since the numbers that they came with may be among those that they are to have.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(order["descriptors"] + received) + 1) for each in received]
    for each in received:
        os.close(each)
    for source, target in zip(moved, order["descriptors"], strict=True):
        os.dup2(source, target)
        os.close(source)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.getppid = lambda: order["parent"]
    if address := order.get("engines"):
        warm_start.use(types.SimpleNamespace(address_of=lambda kind: address, suit=lambda environment: True))
    return order["command"]


def run(command):
    match command:
        case ["-c", program, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(program, {"__name__": "__main__"})
        case ["-P", "-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    {warm_start.FRONTEND: import_frontend, warm_start.ENGINE: import_engine}[sys.argv[1]]()
    gc.freeze()  # a collection in a fork would copy every page
    gc.enable()
    connection = fork_for_each_connection(socket.socket(fileno=int(sys.argv[2])))
    fork_under_watch(connection)
    run(take_order(connection))
