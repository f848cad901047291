"""The keys that a server asks for, and the certificate that it shows."""

import ssl
from functools import partial
from pathlib import Path
from typing import NoReturn

from splitserve.errors import OptionError, StartupError
from splitserve.launch.rotation import Rotating


def open_keys(flag: str, key: str | None, path: str | None) -> Rotating[list[bytes]] | None:
    if key is not None and path is not None:
        raise OptionError(f"give {flag} or {flag}-file, not both")
    if path is not None:
        return Rotating([path], partial(_read_keys, f"{flag}-file", path))
    if key is None:
        return None
    if not _is_key(key):
        raise OptionError(f"{flag}: a key must be one line of ASCII text, and not empty")
    return Rotating([], lambda: [key.encode()])


def open_certificate(certfile: str | None, keyfile: str | None) -> Rotating[ssl.SSLContext] | None:
    if certfile is None:
        if keyfile is not None:
            raise OptionError("--ssl-keyfile needs --ssl-certfile")
        return None
    return Rotating([certfile, *filter(None, [keyfile])], partial(_load_certificate, certfile, keyfile))


def accepting_context(certificate: Rotating[ssl.SSLContext]) -> ssl.SSLContext:
    """Hands each new connection to the current certificate's context, whether or not its client names a host.

    Loading into one context instead would leave it broken by a key that does not match.
    """

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        connection.context = certificate()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = choose
    return context


def _is_key(text: str) -> bool:
    return bool(text) and text == text.strip() and text.isascii() and text.isprintable()


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from None


def _read_keys(flag: str, path: str) -> list[bytes]:
    lines = _read(flag, path).decode("utf-8-sig", errors="replace").split("\n")
    keys = [line.strip() for line in lines if line.strip()]
    if not keys or not all(map(_is_key, keys)):
        raise OptionError(f"{flag}: {path} must hold at least one key, each as one line of ASCII text")
    return [key.encode() for key in keys]


def _load_certificate(certfile: str, keyfile: str | None) -> ssl.SSLContext:
    key_flag, key_path = ("--ssl-keyfile", keyfile) if keyfile else ("--ssl-certfile", certfile)

    def refuse_password() -> NoReturn:  # OpenSSL would ask on the terminal
        raise StartupError(f"{key_flag}: the key in {key_path} is encrypted; give one with no password")

    if b"CERTIFICATE-----" not in _read("--ssl-certfile", certfile):
        raise StartupError(f"--ssl-certfile: {certfile} holds no PEM certificate")
    if b"PRIVATE KEY-----" not in _read(key_flag, key_path):
        raise StartupError(f"{key_flag}: {key_path} holds no PEM private key; name its file with --ssl-keyfile")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, key_path, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):  # the second, for a key of another kind
            raise StartupError(f"{key_flag}: the key in {key_path} does not match the certificate") from None
        cause = reason.lower().replace("_", " ") if reason else "it or its key is damaged"
        raise StartupError(f"--ssl-certfile: cannot use {certfile}: {cause}") from None
    return context
