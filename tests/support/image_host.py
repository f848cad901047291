"""A web server on loopback that has one image, misbehaves on demand, and counts its connections."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ImageHost(ThreadingHTTPServer):
    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.content, self.num_connections, self.is_closing = content, 0, threading.Event()
        self.place = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.place}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def verify_request(self, request, client_address):
        self.num_connections += 1
        return True

    def __exit__(self, *exception):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, target = self.path.partition("?")
        with contextlib.suppress(OSError):
            self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(path, 200))
            self.send_header("location", target or path)
            self.end_headers()
            while path == "/endless":
                self.wfile.write(bytes(2**16))
            while path == "/drip" and not self.server.is_closing.wait(0.02):
                self.wfile.write(b"\0")
            self.wfile.write(self.server.content)

    def log_message(self, *arguments):
        pass
