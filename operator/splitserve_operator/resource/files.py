"""Reads InferenceServices from YAML or JSON as people save it, and points at the line of a mistake."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from splitserve.errors import StartupError
from splitserve_operator.manifests import GROUP, Manifest
from splitserve_operator.resource.errors import FieldPath, InvalidResource
from splitserve_operator.resource.validation import checked_spec, refuse_unknown_fields
from splitserve_operator.settings import Settings

_METADATA_FIELDS = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName", "uid", "selfLink"),
    *("resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    "managedFields",
)


class _Loader(yaml.SafeLoader):
    """Reads as Kubernetes does: keys and dates are text, and a key may not repeat."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_text(self, node: Any) -> str:
        try:
            # JSON escapes an emoji as two halves, which PyYAML leaves apart.
            return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise yaml.MarkedYAMLError(problem="an escape is half a character", problem_mark=node.start_mark) from None


for _tag in ("str", "timestamp", "value"):  # the last is a lone `=`
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def read_services(file: str, settings: Settings) -> list[Manifest]:
    """Every InferenceService in `file` (`-` is standard input), each of them valid. Other kinds are skipped."""
    source = "standard input" if file == "-" else file
    text = _read_text(file, source)
    try:
        return _parse_services(text, source, settings)
    except StartupError as error:
        if (position := text.find("\N{NO-BREAK SPACE}")) < 0:
            raise
        # Text copied from a web page has these, and no editor shows them.
        line = text.count("\n", 0, position) + 1
        raise StartupError(
            f"{error} (line {line} has a no-break space, which YAML does not take for a space)"
        ) from None


def _parse_services(text: str, source: str, settings: Settings) -> list[Manifest]:
    services = []
    try:
        for document, node in _documents(text):
            if _is_service(document):
                _check(document, node, source, settings)
                services.append(document)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        opened = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise StartupError(f"{source}{line}: not valid YAML: {error.problem}{opened}") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not services:
        raise StartupError(f"{source}: no document has `kind: InferenceService` and an apiVersion of {GROUP}")
    return services


def _read_text(file: str, source: str) -> str:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{source}:{line}: not valid {error.encoding}; save the file as UTF-8") from None
    try:
        json.loads(text)
    except ValueError:
        return text
    return text.replace("\t", " ")  # JSON is YAML, except that it may be indented with tabs


def _documents(text: str) -> Iterator[tuple[Any, yaml.Node]]:
    """Each document with its syntax tree. A list, or a `kind: List` from `kubectl get`, stands for its items."""
    loader = _Loader(text)
    while loader.check_node():
        node = loader.get_node()
        assert node is not None
        document = loader.construct_document(node)
        if isinstance(document, dict) and isinstance(document.get("items"), list):
            document, node = document["items"], _locate(node, ("items",))[0]
        if isinstance(document, list):
            yield from zip(document, node.value, strict=True)
        else:
            yield document, node


def _is_service(document: Any) -> bool:
    """KServe and OME have a kind of the same name. One with our group or our kind alone is ours, with a mistake."""
    if not isinstance(document, dict):
        return False
    group, kind = str(document.get("apiVersion")).rpartition("/")[0], document.get("kind")
    return kind != "PodSet" if group == GROUP else not group and kind == "InferenceService"


def _check(document: Manifest, node: yaml.Node, source: str, settings: Settings) -> None:
    try:
        checked_spec(document, settings)
        # Only here: in a cluster the API server does this, and a later one may know more fields.
        refuse_unknown_fields(document["metadata"], _METADATA_FIELDS, ("metadata",))
    except InvalidResource as error:
        raise StartupError(f"{source}:{_locate(node, error.path)[1]}: {error}") from None


def _locate(node: yaml.Node, path: FieldPath) -> tuple[yaml.Node, int]:
    """The deepest node on `path` that exists, and the line on which its key is."""
    line = node.start_mark.line
    for step in path:
        children: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
        if isinstance(node, yaml.MappingNode):
            children = {key.value: (key, value) for key, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            children = {index: (item, item) for index, item in enumerate(node.value)}
        if step not in children:
            break
        key, node = children[step]
        line = key.start_mark.line
    return node, line + 1
