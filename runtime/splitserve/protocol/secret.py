"""The service's shared secret, and the keys derived from it. The secret itself never leaves a process."""

import hmac
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import zmq
from zmq.utils import z85

from splitserve.errors import StartupError

MIN_SECRET_BYTES = 16


@dataclass(frozen=True)
class CurveKeys:
    """A CURVE key pair in ZMQ's Z85 text form."""

    public: bytes
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class ClusterSecret:
    """Processes without a secret file share the empty secret, so there is one handshake with or without one."""

    value: bytes = field(default=b"", repr=False)

    @classmethod
    def load(cls, path: str | None) -> "ClusterSecret":
        if path is None:
            return cls()
        try:
            value = Path(path).read_bytes().strip()
        except OSError as error:
            raise StartupError(f"--cluster-secret-file: cannot read {path}: {error.strerror}") from None
        if len(value) < MIN_SECRET_BYTES:
            raise StartupError(
                f"--cluster-secret-file: {path} holds {len(value)} bytes, and a secret needs {MIN_SECRET_BYTES}; "
                "make one with `openssl rand -hex 32`"
            )
        return cls(value)

    def derive(self, purpose: str, data: bytes = b"") -> bytes:
        """32 bytes that only holders of the secret can compute, and that tell nothing about other purposes."""
        return hmac.digest(self.value, purpose.encode() + b"\0" + data, "sha256")

    def curve_keys(self, side: Literal["engine", "frontend"]) -> CurveKeys:
        secret_key = z85.encode(self.derive(f"curve/{side}"))
        return CurveKeys(public=zmq.curve_public(secret_key), secret=secret_key)
