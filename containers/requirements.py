"""Prints an image's requirements from pyproject.toml, so that no second list of versions can drift from it.

Usage: requirements.py {operator,runtime} PYPROJECT [EXTRA...]
"""

import re
import sys
import tomllib
from pathlib import Path

OPERATOR_NEEDS = {"aiohttp", "kopf", "kubernetes", "msgspec", "prometheus-client", "pydantic", "pyyaml", "typer"}


def requirements(image: str, pyproject: Path, extras: list[str]) -> list[str]:
    project = tomllib.loads(pyproject.read_text())["project"]
    if unknown := set(extras) - project["optional-dependencies"].keys():
        sys.exit(f"EXTRAS: there is no {', '.join(sorted(unknown))}")
    declared = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    by_name = {re.split(r"[^\w.-]", line)[0]: line for line in declared}
    names = {"operator": OPERATOR_NEEDS, "runtime": by_name.keys()}[image]
    return [by_name[name] for name in sorted(names)]


if __name__ == "__main__":
    print("\n".join(requirements(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])))
