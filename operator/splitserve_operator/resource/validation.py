"""Turns a manifest into a checked spec. This holds the checks that the CRD cannot make, and repeats those it can."""

import re
import typing
from typing import Any

from pydantic import BaseModel, ValidationError

from splitserve_operator.manifests import API_VERSION, Manifest, dig
from splitserve_operator.resource.errors import FieldPath, InvalidResource, unknown_field
from splitserve_operator.resource.options import role_options
from splitserve_operator.resource.privileges import check_host_path, check_pod, require
from splitserve_operator.resource.spec import NAME_ADVICE, NAME_PATTERN, ServiceSpec
from splitserve_operator.settings import Settings

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")


def checked_spec(resource: Manifest, settings: Settings) -> ServiceSpec:
    """The spec of `resource`, or InvalidResource for its first mistake."""
    _check_envelope(resource)
    try:
        spec = ServiceSpec.model_validate(resource.get("spec") or {})
    except ValidationError as error:
        raise _explain(error) from None
    namespace = dig(resource, "metadata", "namespace", default="default")
    for part, weights in spec.model.parts.items():
        if weights.scheme == "file":
            check_host_path(weights.location, ("spec", *part.split("."), "uri"), settings)
    for role, role_spec in spec.roles.items():
        role_options(spec, role)
        check_pod(role_spec.pod, ("spec", role, "pod"), namespace, settings)
    check_pod(spec.router.pod, ("spec", "router", "pod"), namespace, settings)
    _check_combinations(spec, namespace, settings)
    return spec


def _check_envelope(resource: Manifest) -> None:
    for field, expected in (("apiVersion", API_VERSION), ("kind", "InferenceService")):
        if resource.get(field) != expected:
            raise InvalidResource((field,), f"must be {expected}, not {resource.get(field) or ''!r}")
    for field in resource:
        if field not in _TOP_LEVEL_FIELDS:
            raise InvalidResource((field,), "unknown field at the top level; is it indented too little?")
    name = dig(resource, "metadata", "name")
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise InvalidResource(("metadata", "name"), "is required" if name is None else f"{name!r} {NAME_ADVICE}")


def _check_combinations(spec: ServiceSpec, namespace: str, settings: Settings) -> None:
    if spec.network.rdma:
        require(settings, "rdma", ("spec", "network", "rdma"))
    if gateway := spec.network.gateway_ref:
        require(settings, f"gateway={gateway.namespace or namespace}/{gateway.name}", ("spec", "network", "gatewayRef"))
    if spec.router.pod.host_network:
        raise InvalidResource(("spec", "router", "pod", "hostNetwork"), "is for workers; routers are behind a Service")
    for role, role_spec in spec.roles.items():
        if role_spec.pod.host_network and spec.network.isolate:
            problem = "takes the pods out of reach of network.isolate; set only one of the two"
            raise InvalidResource(("spec", role, "pod", "hostNetwork"), problem)
        if spec.model.cache and any(volume["name"] == "cache" for volume in role_spec.pod.volumes):
            raise InvalidResource(("spec", role, "pod", "volumes"), "replaces the volume of model.cache; set only one")


def _explain(error: ValidationError) -> InvalidResource:
    # A misspelt field is also a missing one, and the misspelling is the better thing to report.
    first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    location = first["loc"]
    match first["type"]:
        case "extra_forbidden":
            problem = unknown_field(str(location[-1]), _fields_at(location[:-1]))
        case "missing":
            problem = "is required"
        case "value_error":
            problem = str(first["ctx"]["error"])
        case "model_type" | "dict_type":
            problem = f"must be a mapping, not {first['input']!r}"
        case "string_type":
            problem = f"must be a string, not {first['input']!r}; put it in quotes"
        case "int_type" if "resources" in location:
            # pydantic ends the path with the member of the union that it tried.
            location, problem = location[:-1], f"must be a whole number or a string, not {first['input']!r}"
        case _:
            problem = f"{first['msg'].replace('Input should', 'must')}, not {first['input']!r}"
    return InvalidResource(("spec", *location), problem)


def _fields_at(path: FieldPath) -> list[str]:
    model: Any = ServiceSpec
    for step in path:
        if isinstance(step, str):
            annotation = next(field.annotation for field in model.model_fields.values() if field.alias == step)
            model = _model_in(annotation)
    return [field.alias for field in model.model_fields.values()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """It may be wrapped more than once, as in an optional list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
