"""Private certificate authorities, for a hub mirror or an S3 server."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import certifi

from splitserve.errors import StartupError

CA_VARIABLE = "SPLITSERVE_CA_CERTS"


@contextlib.contextmanager
def trusting_private_cas(bundle_variable: str) -> Iterator[None]:
    """Meanwhile, `bundle_variable` names a file with the private authorities and those that were trusted before.

    A variable is the only thing that reaches each client of a library: Xet's in Rust, and the one for AWS's tokens.
    """
    private = os.environ.get(CA_VARIABLE, "").strip().encode("ascii", errors="ignore")
    if not private:
        yield
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=private.decode())
    except ssl.SSLError:
        raise StartupError(f"{CA_VARIABLE} must hold the text of PEM certificates") from None
    before = os.environ.get(bundle_variable)
    known = Path(before or ssl.get_default_verify_paths().cafile or certifi.where())
    with tempfile.NamedTemporaryFile(prefix="splitserve-", suffix=".pem") as bundle:
        bundle.write(b"\n".join([private, known.read_bytes() if known.is_file() else b""]))
        bundle.flush()
        os.environ[bundle_variable] = bundle.name
        try:
            yield
        finally:
            if before is None:
                del os.environ[bundle_variable]
            else:
                os.environ[bundle_variable] = before


def explain_distrust(cause: str) -> str:
    """Adds the remedy to an error's text, if it is about a certificate."""
    if "CERTIFICATE_VERIFY_FAILED" not in cause:
        return cause
    return f"{cause}; for a private CA, set {CA_VARIABLE}, or ca.crt in the model's Secret"
