"""Stands between clients and a server on loopback, counts what is served, and can stop in the middle of it."""

import contextlib
import math
import socket
import threading


class MeteredProxy:
    def __init__(self, server_port):
        self.served_bytes = self.num_connections = 0
        self._limit = math.inf
        self._changed = threading.Condition()
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_holding(self):
        return self.served_bytes >= self._limit

    def hold_after(self, num_bytes):
        with self._changed:
            self._limit = self.served_bytes + num_bytes
            self._changed.notify_all()

    def release(self):
        self.hold_after(math.inf)

    def cut_connections(self):
        for each in self._sockets[:]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        """From now on the server is away."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut_connections()
        self.release()
        for each in [self._listener, *self._sockets]:
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self.num_connections += 1
                self._sockets += [client, server]
                threading.Thread(target=self._pass_on, args=(client, server, False), daemon=True).start()
                threading.Thread(target=self._pass_on, args=(server, client, True), daemon=True).start()

    def _pass_on(self, source, target, is_metered):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_metered:
                    with self._changed:
                        self._changed.wait_for(lambda: not self.is_holding)
                        self.served_bytes += len(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
