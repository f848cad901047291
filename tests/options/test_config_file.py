import json

import pytest

from splitserve.errors import StartupError
from splitserve.launch import serve
from splitserve.options import ServeOptions, from_mapping

PARSER = serve.build_parser()
CONFIG = """\
# A comment
model-path: org/model
served_model_name: 1.10
revision: 0123
port: 8000
tp-size: 1
mem-fraction-static: .5
disable-radix-cache: yes
disable-cuda-graph: false
disaggregation-mode: null
cuda-graph-bs: [1, 8]
json-model-override-args:
  rope_scaling: {rope_type: linear, factor: 2e0}
"""
FLAGS = [
    *("--model-path", "org/model", "--served-model-name", "1.10", "--revision", "0123", "--port", "8000"),
    *("--mem-fraction-static", "0.5", "--disable-radix-cache", "--cuda-graph-bs", "1", "8"),
    *("--json-model-override-args", '{"rope_scaling": {"factor": 2.0, "rope_type": "linear"}}'),
]


def read(*argv):
    return from_mapping(ServeOptions, PARSER.read(map(str, argv))[1])


@pytest.mark.parametrize(
    "content",
    [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), f"---\n{CONFIG}---\n".encode("utf-16")],
    ids=["plain", "windows", "utf-16 between markers"],
)
def test_a_file_means_what_its_flags_would(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    assert read("--config", tmp_path / "a.yaml") == read(*FLAGS)


def test_flags_win_wherever_they_stand_and_however_they_are_spelled(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"model_path": "a", "port": 1, "host": "::1"}, indent="\t"))
    options = read("--model", "b", "--config", tmp_path / "a.json", "--port=2")
    assert (options.model.model_path, options.http.port, options.http.host) == ("b", 2, "::1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nprot: 1\n", "a.yaml:2: unknown option 'prot'; did you mean 'port'"),
        ("model: m\nmodel-path: n\n", "a.yaml:2: 'model-path' is set twice"),
        ("model: m\n\ndcp-size: 2\n", "a.yaml:3: --dcp-size: not supported"),
        ("model: m\napi-key:\n", "a.yaml:2: 'api-key' has no value"),
        ("port: [1]\n", "a.yaml:1: --port: .* is not valid"),
        ("config: a.yaml\n", "a.yaml:1: unknown option 'config'"),
        ("- model\n", "a.yaml:1: expected one mapping"),
        ("model: m\n---\nport: 1\n", "a.yaml:3: expected one mapping"),
        ("model: [m\n", "a.yaml:2: not valid YAML"),
        ("model:\N{NO-BREAK SPACE}m\n", "line 1 has a no-break space"),
        ("json-model-override-args: !!python/object:os.stat_result {}\n", "a.yaml:1: not valid YAML"),
        (None, "cannot read .*a.yaml: No such file"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, text, message):
    if text is not None:
        (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        read("--config", tmp_path / "a.yaml")
