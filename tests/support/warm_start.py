"""Servers and engines as forks of a nursery, which spares each of them the seconds that its imports take.

A fork runs the same command, with the same environment and descriptors. But it is not its starter's child, it shares
the seed of `hash` with its siblings, and it has imported much already. A test that is about such things is marked
`cold_start`, and gets new interpreters.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

FRONTEND, ENGINE = "splitserve.launch", "splitserve.engine.main"  # the kinds, as forks show them in their command lines
ENGINE_MODULES = (ENGINE, "fake_engine_main", "faulty_rank_main")
# Libraries read such variables as they are imported, so a fork would not notice other values.
READ_AT_IMPORT = ("CUDA_", "HF_", "HOME", "LD_", "OMP_", "PYTHON", "TRITON_", "XDG_")
FORK_TIMEOUT_S = 240  # the first fork waits for the imports

ColdPopen = subprocess.Popen


class Nurseries:
    """One for frontends and one for engines. Each starts only when a test needs it."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="nursery-"))
        self._environment = dict(os.environ)
        self._started = set()
        self._lock = threading.Lock()

    def address_of(self, kind):
        address = f"{self._folder}/{kind}"
        with self._lock:
            if kind not in self._started:
                self._start(kind, address)
                self._started.add(kind)
        return address

    def suit(self, environment):
        names = {name for name, _ in environment.items() ^ self._environment.items()} - {"PYTHONPATH"}
        return not any(name.startswith(READ_AT_IMPORT) for name in names)

    def close(self):
        self._stack.close()

    def _start(self, kind, address):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            command = [sys.executable, Path(__file__).with_name("nursery.py"), kind, str(listener.fileno())]
            process = ColdPopen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=self._environment)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)


class Fork:
    """As much of `Popen` as servers and engines need."""

    def __init__(self, address, args, stdin=None, stdout=None, stderr=None, pass_fds=(), env=None, **order):
        self.args, self.stdin, self.returncode = args, None, None
        self._lock = threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(FORK_TIMEOUT_S)
        self._connection.connect(address)
        with contextlib.ExitStack() as stack:
            descriptors = {0: 0, 1: stdout.fileno() if stdout else 1} | {each: each for each in pass_fds}
            descriptors[2] = descriptors[1] if stderr == subprocess.STDOUT else 2
            if stdin is not None:
                descriptors[0], near_end = os.pipe()
                stack.callback(os.close, descriptors[0])
                self.stdin = os.fdopen(near_end, "wb")
                if stdin == subprocess.DEVNULL:
                    self.stdin.close()
            order = {
                "command": args[1:],
                "descriptors": list(descriptors),
                "environment": dict(os.environ if env is None else env),
                "folder": str(Path.cwd()),
                "parent": os.getpid(),
                "group": os.getpgrp(),
            } | order
            socket.send_fds(self._connection, [json.dumps(order).encode()], list(descriptors.values()))
        self.pid = int(self._connection.recv(32))
        self._connection.setblocking(False)

    def poll(self):
        with self._lock:
            if self.returncode is None:
                with contextlib.suppress(BlockingIOError):
                    self.returncode = int(self._connection.recv(32))
                    self._let_go()
        return self.returncode

    def wait(self, timeout=FORK_TIMEOUT_S):
        deadline_s = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline_s:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _let_go(self):
        with self._connection:
            self._connection.shutdown(socket.SHUT_WR)
            self._connection.settimeout(FORK_TIMEOUT_S)
            self._connection.recv(1)  # returns when the process is gone


class Popen(ColdPopen):
    """Takes the place of `subprocess.Popen`, to catch the engines that the code under test starts."""

    nurseries = None  # None while every start must be cold

    def __new__(cls, args=(), *positional, **settings):
        match args:
            case [sys.executable, "-P", "-m", module, *_] if module in ENGINE_MODULES:
                is_plain = not positional and settings.keys() <= {"stdin", "pass_fds", "env"}
                if is_plain and _can_fork(settings.get("env") or os.environ):
                    return Fork(cls.nurseries.address_of(ENGINE), args, **settings)
        return super().__new__(cls)


def use(nurseries):
    Popen.nurseries, subprocess.Popen = nurseries, Popen


def start_server(args, log, environment, has_engines):
    """It leads a group of its own, which its engines join."""
    settings = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT, "env": environment}
    if not _can_fork(environment):
        return ColdPopen(args, start_new_session=True, **settings)
    engines = Popen.nurseries.address_of(ENGINE) if has_engines else None
    return Fork(Popen.nurseries.address_of(FRONTEND), args, **settings, group=0, engines=engines)


def _can_fork(environment):
    return Popen.nurseries is not None and Popen.nurseries.suit(environment)
