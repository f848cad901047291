"""Reads InferenceServices from YAML or JSON, and points at the line of a mistake."""

from collections.abc import Iterator
from typing import Any

import yaml

from splitserve.errors import StartupError
from splitserve.options.yaml_files import Loader, open_yaml, source_name
from splitserve_operator.manifests import GROUP, Manifest
from splitserve_operator.resource.errors import FieldPath, InvalidResource, refuse_unknown_fields
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

_METADATA_FIELDS = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName", "uid", "selfLink"),
    *("resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    "managedFields",
)


def read_services(file: str, settings: Settings, *, may_be_empty: bool = False) -> list[Manifest]:
    """Every InferenceService in `file` (`-` is standard input), each of them valid. Other kinds are skipped."""
    source, services = source_name(file), []
    with open_yaml(file) as loader:
        for document, node in _documents(loader):
            if _is_service(document):
                _check(document, node, source, settings)
                services.append(document)
        if not (services or may_be_empty):
            raise StartupError(f"{source}: no document has `kind: InferenceService` and an apiVersion of {GROUP}")
    return services


def _documents(loader: Loader) -> Iterator[tuple[Any, yaml.Node]]:
    """Each document with its syntax tree. A list, or a `kind: List` from `kubectl get`, stands for its items."""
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
