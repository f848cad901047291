import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from service_resources import service_resource
from splitserve.errors import StartupError
from splitserve_operator.local.render import render
from splitserve_operator.resource.files import read_services
from splitserve_operator.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAT = (EXAMPLES / "chat.yaml").read_text()
KSERVE = "apiVersion: serving.kserve.io/v1beta1\nkind: InferenceService\nmetadata: {name: theirs}\nspec: {}\n"


def splitserve(*argv, stdin=None):
    command = [sys.executable, "-m", "splitserve_operator", *argv]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)


def read(tmp_path, content):
    path = tmp_path / "in.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_services(str(path), Settings())


def test_render_prints_every_object_of_the_service_and_no_secret():
    result = splitserve("render", "-f", "-", "--runtime-image", "acme/runtime:1", stdin=CHAT)
    objects = list(yaml.safe_load_all(result.stdout))
    assert [each["kind"] for each in objects] == [
        *("PodSet", "PodSet", "ControllerRevision", "ControllerRevision", "Pod", "Pod", "Secret", "ConfigMap"),
        *("ServiceAccount", "Role", "RoleBinding", "Deployment", "Service"),
        *("PodDisruptionBudget", "PodDisruptionBudget"),
    ]
    assert objects[4]["spec"]["containers"][0]["image"] == "acme/runtime:1"
    assert set(objects[6]["stringData"].values()) == {"generated"}


def test_a_mistake_is_one_line_and_a_failing_exit():
    result = splitserve("render", "-f", "-", stdin=CHAT.replace("decode: {replicas", "decode: {replica"))
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: standard input:7: spec.decode.replica: unknown field; did you mean 'replicas'?\n"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_the_example_is_valid(path):
    settings = Settings(allowed=("rdma", "gateway=gateways/public"))
    assert read_services(str(path), settings) == [yaml.safe_load(path.read_text())]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CHAT.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CHAT.encode("utf-8-sig"), id="bom"),
        pytest.param(CHAT.encode("utf-16"), id="utf-16"),
        pytest.param(f"---\n# empty\n---\nkind: Secret\n---\n{KSERVE}---\n{CHAT}---\n", id="other documents"),
        pytest.param(json.dumps(yaml.safe_load(CHAT), indent="\t"), id="json with tabs"),
        pytest.param(
            yaml.dump({"kind": "List", "items": [{"kind": "Secret"}, yaml.safe_load(CHAT)]}), id="kubectl get"
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [yaml.safe_load(CHAT)]


@pytest.mark.parametrize(("written", "text"), [("2024-06-01", "2024-06-01"), ("=", "="), (json.dumps("🦙"), "🦙")])
def test_text_is_read_as_kubectl_reads_it(tmp_path, written, text):
    (service,) = read(tmp_path, CHAT.replace('Instruct"', f'Instruct", name: {written}'))
    assert service["spec"]["model"]["name"] == text


@pytest.mark.parametrize("text", ["08123456", "123456e7", "y"])
def test_text_that_kubectl_would_take_for_something_else_is_quoted(text):
    resource = service_resource(decode={"pod": {"labels": {"build": text}}})
    assert f"build: '{text}'" in render([resource], Settings())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CHAT.replace("  decode", "\tdecode"), "in.yaml:7: not valid YAML"),
        (CHAT + "  decode: {replicas: 2}\n", "in.yaml:8: not valid YAML: 'decode' appears twice"),
        (CHAT.replace("  decode", "decode"), "in.yaml:7: decode: unknown field at the top level"),
        (CHAT.replace("v1alpha1", "v1"), "in.yaml:1: apiVersion: must be splitserve.dev/v1alpha1"),
        (
            f"kind: Secret\n---\n{CHAT}  runtime:\n    options:\n      prot: 1\n",
            "in.yaml:12: spec.runtime.options.prot",
        ),
        (CHAT.encode() + b"# caf\xe9\n", "in.yaml:8: not valid utf-8"),
        (CHAT.replace("InferenceService", "Inferenceservice"), "in.yaml:2: kind: must be InferenceService"),
        (CHAT.replace("  decode", "\xa0\xa0decode"), "line 7 has a no-break space"),
        (CHAT.replace("chat}", "chat, namspace: a}"), "in.yaml:3: metadata.namspace: unknown field; did you mean"),
        (CHAT.replace('Instruct"', r'Instruct", name: "\ud83d"'), "in.yaml:5: not valid YAML: an escape is half"),
        (KSERVE, "no document has `kind: InferenceService` and an apiVersion of splitserve.dev"),
        ("", "no document has"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, expected):
    with pytest.raises(StartupError) as caught:
        read(tmp_path, content)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("command", "flag"), [("serve", "--model-path"), ("router", "--prefill"), ("train-draft", "--chats")]
)
def test_a_runtime_command_gets_its_own_flags_and_exit_status(command, flag):
    assert flag in splitserve(command, "--help").stdout
    assert splitserve(command, "--no-such-flag").returncode == 2


def test_help_imports_nothing_heavy():
    code = "import sys, splitserve_operator.cli; print({'torch', 'kopf', 'kubernetes', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
