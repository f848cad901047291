"""Generates the CRDs and a chart's schema from the resource models. `make crds` runs this in the repository's root."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from splitserve_operator.manifests import GROUP, VERSION, Manifest
from splitserve_operator.resource.schema import cel
from splitserve_operator.resource.spec import NAME_ADVICE, NAME_PATTERN, PodSetSpec, ServiceSpec
from splitserve_operator.resource.status import PodSetStatus, ServiceStatus

FOLDERS = ("crds", "charts/splitserve-crds/templates")
VALUES_SCHEMA = "charts/inference-service/values.schema.json"


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path in the repository."""
    header = "# Generated from operator/splitserve_operator/resource by `make crds`. Do not edit.\n"
    return {VALUES_SCHEMA: json.dumps(values_schema(), indent=2) + "\n"} | {
        f"{folder}/{crd['spec']['names']['plural']}.yaml": header + yaml.safe_dump(crd, sort_keys=False, width=120)
        for crd in (inference_service_crd(), pod_set_crd())
        for folder in FOLDERS
    }


def values_schema() -> Manifest:
    """The chart's values are a spec, so Helm can refuse a misspelt field before anything is applied."""
    schema = ServiceSpec.model_json_schema()
    schema["properties"]["global"] = {"type": "object"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def inference_service_crd() -> Manifest:
    ready = '.status.conditions[?(@.type=="Ready")]'
    schema = _root_schema("A language model, served by prefill and decode workers.", ServiceSpec, ServiceStatus)
    return _crd(
        names={"kind": "InferenceService", "shortNames": ["ssvc"]},
        schema=schema | cel(f"self.metadata.name.matches('{NAME_PATTERN}')", f"metadata.name {NAME_ADVICE}"),
        subresources={"status": {}},
        columns=[
            _column("Ready", f"{ready}.status"),
            _column("Reason", f"{ready}.reason"),
            _column("Prefill", ".status.prefill.summary"),
            _column("Decode", ".status.decode.summary"),
            _column("URL", ".status.url"),
            _column("Model", ".spec.model.uri") | {"priority": 1},
            _column("Message", f"{ready}.message") | {"priority": 1},
        ],
    )


def pod_set_crd() -> Manifest:
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return _crd(
        names={"kind": "PodSet"},
        schema=_root_schema("The workers of one role of an InferenceService.", PodSetSpec, PodSetStatus),
        subresources={"status": {}, "scale": scale},
        columns=[
            _column("Desired", ".spec.replicas", "integer"),
            _column("Ready", ".status.readyReplicas", "integer"),
            _column("Updated", ".status.updatedReplicas", "integer"),
            _column("Revision", ".spec.revision"),
        ],
    )


def _crd(names: Manifest, schema: Manifest, subresources: Manifest, columns: list[Manifest]) -> Manifest:
    singular = names["kind"].lower()
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": subresources,
        "additionalPrinterColumns": [*columns, _column("Age", ".metadata.creationTimestamp", "date")],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every service, so `helm uninstall` must leave it.
        "metadata": {"name": f"{singular}s.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": names | {"singular": singular, "plural": f"{singular}s", "categories": ["splitserve"]},
            "versions": [version],
        },
    }


def _column(name: str, json_path: str, column_type: str = "string") -> Manifest:
    return {"name": name, "type": column_type, "jsonPath": json_path}


def _root_schema(description: str, spec: type[BaseModel], status: type[BaseModel]) -> Manifest:
    status_schema: Manifest = _schema_of(status) | {"default": {}}
    status_schema["properties"]["observedGeneration"]["default"] = -1
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": _schema_of(spec),
        "status": status_schema,
    }
    return {"description": description, "type": "object", "required": ["spec"], "properties": properties}


def _schema_of(model: type[BaseModel]) -> Manifest:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(node: Manifest, definitions: dict[str, Any]) -> Manifest:
    """JSON Schema as Kubernetes takes it: no references, no null type, and no defaults to show up in Git's diffs."""
    node = {key: value for key, value in node.items() if key not in ("title", "default")}
    if reference := node.pop("$ref", None):
        return _structural(definitions[reference.rpartition("/")[2]] | node, definitions)
    if options := [option for option in node.pop("anyOf", []) if option != {"type": "null"}]:
        if options == [{"type": "integer"}, {"type": "string"}]:
            return node | {"x-kubernetes-int-or-string": True}
        (only,) = options
        return _structural(only | node, definitions)
    match node.pop("additionalProperties", False):
        case True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            node["additionalProperties"] = _structural(values, definitions)
    if "exclusiveMinimum" in node:  # a flag in OpenAPI 3.0
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(child, definitions) for name, child in node["properties"].items()}
    return node


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).write_text(text)
