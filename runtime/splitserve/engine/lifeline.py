"""What an engine and its parent say over the socket between them: one line of JSON each way, and then its closing."""

import msgspec

from splitserve.distributed.wire import Address
from splitserve.options import ServeOptions

SOCKET_NAME = "engine"


class Launch(msgspec.Struct, frozen=True):
    """Goes over the socket and not on the command line, where other users could read a key."""

    options: ServeOptions
    folder: str  # private; whichever of the two outlives the other removes it
    serve_peers: bool
    parent_pid: int
    rank: int = 0
    hub: Address | None = None  # a rank that has one reports to that instead

    @property
    def endpoint(self) -> str:
        return f"ipc://{self.folder}/{SOCKET_NAME}"


class Report(msgspec.Struct, frozen=True):
    engine_port: int | None = None
    error: str | None = None


def encode_line(message: Launch | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
