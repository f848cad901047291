"""Splitserve's runtime: the engine, its frontend and the router."""

import importlib
from typing import TYPE_CHECKING

from splitserve.version import __version__

if TYPE_CHECKING:
    from splitserve.launch.offline import Engine

__all__ = ["Engine", "__version__"]


def __getattr__(name: str) -> object:
    # Every process imports this package, and most never need the offline engine.
    if name == "Engine":
        return importlib.import_module("splitserve.launch.offline").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
