"""Workers that a test can strike and bring back at the same address, and a wire between them that it can cut."""

import contextlib
import os
import signal
import socket
import threading

from servers import wait_until


class Slot:
    """`start(*flags)` gives a `Server`."""

    def __init__(self, stack, start):
        self._stack, self._start = stack, start
        self.server = stack.enter_context(start())
        stack.callback(self.signal, signal.SIGCONT)  # a frozen engine could not follow its parent

    @property
    def url(self):
        return self.server.url

    def signal(self, number):
        """To the worker and its engine."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.server.process.pid, number)

    def restart(self):
        port = self.server.port
        self.server.wait_exit()
        self.server = self._stack.enter_context(self._start("--port", port))
        return self.server

    def wait_until_clean(self):
        def is_clean():
            load = self.server.load()
            return load["num_running_reqs"] == load["num_waiting_reqs"] == load["num_used_tokens"] == 0

        wait_until(is_clean, "the worker holds nothing")
        # An idle engine checks every page before it flushes.
        assert self.server.http.post("/flush_cache").status_code == 200
        assert "Traceback" not in self.server.log


def row_of(router, worker):
    return next(row for row in router.workers() if row["url"] == worker.url)


def wait_for_state(router, worker, state):
    wait_until(lambda: row_of(router, worker)["state"] == state, f"the worker is {state}")


class CuttingRelay:
    """Passes connections on to `find_port()`. Each is cut once `choose_limit()` bytes have come back, if not None."""

    def __init__(self, find_port, choose_limit):
        self.num_cuts = 0
        self._find_port, self._choose_limit = find_port, choose_limit
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(near, self._choose_limit()), daemon=True).start()

    def _relay(self, near, limit):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._find_port())) as far:
            there = threading.Thread(target=self._copy, args=(near, far, None))
            there.start()
            self._copy(far, near, limit)
            there.join()

    def _copy(self, source, target, limit):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data[:limit])
                if limit is not None and (limit := limit - len(data)) <= 0:
                    self.num_cuts += 1
                    break
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
