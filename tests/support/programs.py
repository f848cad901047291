"""Programs that some tests need, and that pip cannot install."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".venv/tools"  # where .ci/run puts them


def find_program(name):
    path = shutil.which(name, path=f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return path or lacking(f"`{name}`")


def lacking(what):
    """Skips the test, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; .ci/run shows how to install it")
