"""A small Hugging Face hub that serves a folder. It needs only the standard library.

    fake_hub.py publish ROOT REPOSITORY FOLDER [--branch main]      prints the new commit
    fake_hub.py serve ROOT [--host H] [--port P] [--token T] [--certfile F [--keyfile F]]      prints its URL

ROOT holds `OWNER/NAME/commits/COMMIT/FILE` and `OWNER/NAME/refs/BRANCH`, a file with a commit in it. It is read at each
request, so a branch moves when that file changes. With a token, every repository is private. A file `OWNER/NAME/gated`
lets everyone list a repository, and nobody download it.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import re
import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def publish(root, repository, folder, branch="main"):
    """Commit the files of `folder`, move `branch` there, and return the commit, which depends on the content alone."""
    content = [(name, _sha256(Path(folder, name))) for name in _file_names(Path(folder))]
    commit = hashlib.sha1(json.dumps(content).encode()).hexdigest()
    if not (files := Path(root, repository, "commits", commit)).exists():
        shutil.copytree(folder, files)
    ref = Path(root, repository, "refs", branch)
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.with_name(".next").write_text(commit)
    ref.with_name(".next").replace(ref)
    return commit


class FakeHub(ThreadingHTTPServer):
    """As a context manager, it serves in a thread."""

    def __init__(self, root, host="127.0.0.1", port=0, token=None, certfile=None, keyfile=None):
        super().__init__((host, port), _Handler)
        self.root, self.token = Path(root), token
        self.url = f"{'https' if certfile else 'http'}://{host}:{self.server_port}"
        if certfile:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certfile, keyfile)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 300

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self):
        path = urlsplit(self.path).path
        found = INFO.fullmatch(path) or FILE.fullmatch(path)
        if not found or ".." in unquote(path).split("/"):
            return self._reply(404)
        repository, revision = self.server.root / found[1], unquote(found[2] or "main")
        offered = self.headers["Authorization"]
        if self.server.token and offered not in (None, f"Bearer {self.server.token}"):
            return self._reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if not repository.is_dir() or (self.server.token and not offered):
            return self._reply(404 if offered else 401, {"X-Error-Code": "RepoNotFound"})
        ref = repository / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        if not (folder := repository / "commits" / commit).is_dir():
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if found.re is INFO:
            info = {"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in _file_names(folder)]}
            return self._reply(200, {"Content-Type": "application/json"}, json.dumps(info).encode())
        if (repository / "gated").exists():
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if not (file := folder / unquote(found[3])).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(file)}"'}, file.read_bytes())

    do_HEAD = do_GET

    def _reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _file_names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


_etag = functools.cache(_sha256)  # a commit's files never change


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    publishing, serving = commands.add_parser("publish"), commands.add_parser("serve")
    for name in ("root", "repository", "folder"):
        publishing.add_argument(name)
    publishing.add_argument("--branch", default="main")
    for name in ("root", "--token", "--certfile", "--keyfile"):
        serving.add_argument(name)
    serving.add_argument("--host", default="127.0.0.1")
    serving.add_argument("--port", type=int, default=0)
    arguments = vars(parser.parse_args())
    if arguments.pop("command") == "publish":
        print(publish(**arguments))
    else:
        hub = FakeHub(**arguments)
        print(hub.url, flush=True)
        hub.serve_forever()


if __name__ == "__main__":
    main()
