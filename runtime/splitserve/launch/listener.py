"""The HTTP port and its keys. They are checked first, so that a mistake costs no model load."""

import contextlib
import ipaddress
import resource
import socket
from dataclasses import dataclass, field
from pathlib import Path

from splitserve.errors import OptionError, StartupError
from splitserve.options import HttpOptions

BACKLOG = 4096


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)

    @classmethod
    def open(cls, options: HttpOptions) -> "Listener":
        api_key = _read_key("--api-key", options.api_key, options.api_key_file)
        admin_key = _read_key("--admin-api-key", options.admin_api_key, options.admin_api_key_file)
        _allow_many_connections()
        return cls(_bind(options.host, options.port), api_key, admin_key)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """Each stream holds a descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _bind(host: str, port: int) -> socket.socket:
    try:
        if ":" in host:
            return socket.create_server(
                (host, port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=host == "::"
            )
        return socket.create_server((host, port), backlog=BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


def _read_key(flag: str, key: str | None, path: str | None) -> str | None:
    if path is not None:
        if key is not None:
            raise OptionError(f"give {flag} or {flag}-file, not both")
        flag += "-file"
        try:
            key = Path(path).read_text(errors="replace").strip()
        except OSError as error:
            raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise OptionError(f"{flag}: a key must be one line of ASCII text, and not empty")
    return key
