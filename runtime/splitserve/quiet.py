"""Keeps the warnings of a library's import out of the log."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_import() -> Iterator[None]:
    """For torchao, and for transformers' models, which import it. It warns about kernels that are not used here."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
