"""The release number, which the build also reads."""

__version__ = "0.1.0"
