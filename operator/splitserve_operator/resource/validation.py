"""Turns a manifest into a checked spec. This holds the checks that the CRD cannot make, and repeats those it can."""

import difflib
import re
import typing
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from splitserve_operator.manifests import API_VERSION, Manifest, dig
from splitserve_operator.resource.errors import FieldPath, InvalidResource
from splitserve_operator.resource.options import role_options
from splitserve_operator.resource.spec import NAME_ADVICE, NAME_PATTERN, PodOverrides, ServiceSpec
from splitserve_operator.settings import Settings

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_QUANTITY_PATTERN = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?"
_ENV_FIELDS = ("name", "value", "valueFrom")
# Those that the `restricted` Pod Security level admits.
_SAFE_VOLUME_TYPES = (
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
)


def checked_spec(resource: Manifest, settings: Settings) -> ServiceSpec:
    """The spec of `resource`, or InvalidResource for its first mistake."""
    _check_envelope(resource)
    try:
        spec = ServiceSpec.model_validate(resource.get("spec") or {})
    except ValidationError as error:
        raise _explain(error) from None
    if spec.model.scheme == "file":
        _check_host_path(spec.model.location, ("spec", "model", "uri"), settings)
    for role, role_spec in spec.roles.items():
        role_options(spec, role)
        _check_pod(role_spec.pod, ("spec", role, "pod"), settings)
    _check_pod(spec.router.pod, ("spec", "router", "pod"), settings)
    return spec


def refuse_unknown_fields(fields: Manifest, known: Sequence[str], path: FieldPath) -> None:
    for field in fields:
        if field not in known:
            raise InvalidResource((*path, field), _unknown_field(field, known))


def _unknown_field(field: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(field, known, n=1)
    return f"unknown field; did you mean {nearest[0]!r}?" if nearest else f"unknown field; expected {', '.join(known)}"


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


def _check_pod(pod: PodOverrides, path: FieldPath, settings: Settings) -> None:
    for field, key in (("env", "name"), ("volumes", "name"), ("volumeMounts", "mountPath")):
        for index, entry in enumerate(pod.to_json().get(field, [])):
            if not isinstance(entry.get(key), str):
                raise InvalidResource((*path, field, index, key), "is required, and must be a string")
    for section, quantities in pod.resources.to_json().items():
        for name, quantity in quantities.items():
            if not re.fullmatch(_QUANTITY_PATTERN, str(quantity).strip()):
                problem = f"{quantity!r} is not a quantity like 2, 500m or 4Gi"
                raise InvalidResource((*path, "resources", section, name), problem)
    for index, variable in enumerate(pod.env):
        refuse_unknown_fields(variable, _ENV_FIELDS, (*path, "env", index))
        if not isinstance(variable.get("value", ""), str):
            raise InvalidResource((*path, "env", index, "value"), "must be a string; put it in quotes")
    for index, volume in enumerate(pod.volumes):
        for volume_type in sorted(volume.keys() - {"name", *_SAFE_VOLUME_TYPES}):
            where = (*path, "volumes", index, volume_type)
            if volume_type != "hostPath":
                raise InvalidResource(where, f"must be hostPath or one of {', '.join(_SAFE_VOLUME_TYPES)}")
            _check_host_path(str(dig(volume, "hostPath", "path")), where, settings)


def _check_host_path(host_path: str, path: FieldPath, settings: Settings) -> None:
    if not settings.allows_host_path(host_path):
        allowed = ", ".join(settings.allowed_host_paths) or "none"
        raise InvalidResource(
            path,
            f"{host_path} is not under an allowed host path ({allowed}); "
            "add it to the operator chart's allowedHostPaths (--allow-host-path)",
        )


def _explain(error: ValidationError) -> InvalidResource:
    # A misspelt field is also a missing one, and the misspelling is the better thing to report.
    first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    location = first["loc"]
    match first["type"]:
        case "extra_forbidden":
            problem = _unknown_field(str(location[-1]), _fields_at(location[:-1]))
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
            candidates = (annotation, *typing.get_args(annotation))
            model = next(each for each in candidates if isinstance(each, type) and issubclass(each, BaseModel))
    return [field.alias for field in model.model_fields.values()]
