"""Prints an image's requirements from pyproject.toml, so that no second list of versions can drift from it.

Usage: requirements.py {operator,runtime} PYPROJECT
"""

import re
import sys
import tomllib
from pathlib import Path

OPERATOR_NEEDS = {"kopf", "kubernetes", "msgspec", "pydantic", "pyyaml", "typer"}


def requirements(image: str, pyproject: Path) -> list[str]:
    declared = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    by_name = {re.split(r"[^\w.-]", line)[0]: line for line in declared}
    names = {"operator": OPERATOR_NEEDS, "runtime": by_name.keys()}[image]
    return [by_name[name] for name in sorted(names)]


if __name__ == "__main__":
    print("\n".join(requirements(sys.argv[1], Path(sys.argv[2]))))
