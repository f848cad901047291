"""Splitserve's runtime: the engine, its frontend and the router."""

from splitserve.version import __version__

__all__ = ["__version__"]
