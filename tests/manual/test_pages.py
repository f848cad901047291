"""What the manual shows can be typed in: its links lead somewhere, its YAML is valid and its flags exist."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from manual import FENCE, PAGES, ROOT, blocks, commands
from splitserve.launch import router, serve
from splitserve.options import RouterOptions, ServeOptions
from splitserve.options.parsing import from_mapping
from splitserve_operator.cli import app
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

CHAT = (ROOT / "examples/chat.yaml").read_text()
OWN_COMMANDS = [words[1:] for words in commands() if words[0] == "splitserve"]
SERVERS = {"serve": (serve, ServeOptions), "router": (router, RouterOptions)}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_readme_shows_the_file_that_make_run_serves():
    assert yaml.safe_load(blocks("yaml")[0]) == yaml.safe_load(CHAT)


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split(":")[0])
def test_yaml_is_a_valid_part_of_a_service(text):
    service, part = yaml.safe_load(CHAT), yaml.safe_load(text)
    service["spec"] |= {"runtime": part} if "options" in part else part.get("spec", part)
    assert checked_spec(service, Settings(allowed=("rdma",)))


def test_json_is_a_value_or_one_on_each_line():
    for text in blocks("json"):
        for value in re.split(r"\n(?=\{)", text):
            assert json.loads(value)


@pytest.mark.parametrize("words", OWN_COMMANDS, ids=" ".join)
def test_a_command_has_the_flags_that_are_shown(words):
    command, *arguments = [word.strip("[]") for word in words if word != "[FLAGS]"]
    if command in SERVERS:
        module, options = SERVERS[command]
        assert from_mapping(options, module.build_parser().read(arguments)[1])
    else:
        known = re.findall(r"-[\w-]+", CliRunner().invoke(app, [command, "--help"]).output)
        assert {word for word in arguments if word.startswith("-")} <= set(known)


def test_commands_name_files_that_exist():
    folders = "benchmarks", "charts", "containers", "e2e", "examples", "tests"
    paths = {word for words in commands() for word in words if re.fullmatch(rf"({'|'.join(folders)})/[\w./-]+", word)}
    assert paths
    assert {path for path in paths if not (ROOT / path).exists()} == set()
