"""The HTTP port, its keys and its certificate. They are checked first, so that a mistake costs no model load."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass

from splitserve.errors import StartupError
from splitserve.launch.credentials import open_certificate, open_keys
from splitserve.launch.rotation import Rotating
from splitserve.open_files import allow_many_connections
from splitserve.options import HttpOptions

BACKLOG = 4096


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    api_key: Rotating[list[bytes]] | None
    admin_key: Rotating[list[bytes]] | None
    certificate: Rotating[ssl.SSLContext] | None

    @classmethod
    def open(cls, options: HttpOptions) -> "Listener":
        api_key = open_keys("--api-key", options.api_key, options.api_key_file)
        admin_key = open_keys("--admin-api-key", options.admin_api_key, options.admin_api_key_file)
        certificate = open_certificate(options.ssl_certfile, options.ssl_keyfile)
        allow_many_connections()
        return cls(_bind(options.host, options.port), api_key, admin_key, certificate)

    def refresh(self) -> None:
        for credential in (self.api_key, self.admin_key, self.certificate):
            if credential is not None:
                credential.refresh()

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        scheme = "http" if self.certificate is None else "https"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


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
