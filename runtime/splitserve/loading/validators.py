"""Keeps transformers from importing its model code, a fifth of an engine's start, just to read a Llama's config."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

ACTIVATIONS = "transformers.activations"


def import_validators_alone() -> None:
    """They import all that code for a table of activations' names, and are made to do without the table."""
    if ACTIVATIONS in sys.modules:
        return
    sys.modules[ACTIVATIONS] = SimpleNamespace(ACT2FN={})  # type: ignore[assignment]
    try:
        with contextlib.suppress(ImportError):  # a version that needs more is imported in the usual way
            importlib.import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[ACTIVATIONS]
