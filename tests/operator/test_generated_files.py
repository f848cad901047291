"""Files that repeat what the code says must not drift from it."""

import ast
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from splitserve.version import __version__
from splitserve_operator.resource.crd import generated_files, inference_service_crd

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", generated_files())
def test_the_crd_is_current_and_small(path):
    assert (ROOT / path).read_text() == generated_files()[path], "run `make crds`"
    assert (ROOT / path).stat().st_size < 100_000


def test_the_reference_names_every_field():
    def field_names(schema):
        for name, child in schema.get("properties", {}).items():
            yield name
            yield from field_names(child)

    schema = inference_service_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/resource.md").read_text()))))
    assert set(field_names(schema)) <= documented


@pytest.mark.parametrize("chart", sorted((ROOT / "charts").iterdir()), ids=lambda chart: chart.name)
def test_the_chart_has_the_projects_version(chart):
    metadata = yaml.safe_load((chart / "Chart.yaml").read_text())
    assert (metadata["version"], metadata["appVersion"]) == (__version__, __version__)


def test_the_operators_image_installs_what_the_operator_imports_and_no_torch():
    command = [sys.executable, ROOT / "containers/requirements.py", "operator", ROOT / "pyproject.toml"]
    installed = set(re.findall(r"^[\w-]+", subprocess.check_output(command, text=True), re.MULTILINE))

    # The parts of the runtime that the operator loads count too.
    roots = [f"splitserve_operator.{name}" for name in ("cli", "controller.process", "local.render", "resource.files")]
    code = f"import sys, {', '.join(roots)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    modules = set()
    for name in loaded:
        if name.startswith("splitserve"):
            for node in ast.walk(ast.parse(Path(importlib.util.find_spec(name).origin).read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    modules.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    third_party = modules - sys.stdlib_module_names - {"splitserve", "splitserve_operator"}
    third_party -= {"urllib3"}  # kubernetes brings it
    assert {providers[module][0].lower().replace("_", "-") for module in third_party} == installed
