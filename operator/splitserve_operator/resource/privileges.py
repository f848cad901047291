"""Checks a `pod` section, and that it asks for no more than the cluster's administrator has allowed."""

import re
from typing import Any

from splitserve_operator.manifests import CONTAINER, Manifest, dig
from splitserve_operator.resource.errors import FieldPath, InvalidResource, refuse_unknown_fields
from splitserve_operator.resource.pods import REQUIRED_TERMS, PodOverrides
from splitserve_operator.settings import Settings

_QUANTITY_PATTERN = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?"
_KIND_NAMES: dict[type, str] = {dict: "mapping", list: "list", str: "string"}
_APPARMOR_PREFIX = "container.apparmor.security.beta.kubernetes.io/"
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
# What a patch may set is listed, and not what it may not, since each Kubernetes release can add a way to a privilege.
_PATCH_FIELDS = (
    *("containers", "initContainers", "securityContext", "priorityClassName", "runtimeClassName", "schedulerName"),
    *("topologySpreadConstraints", "schedulingGates", "resourceClaims", "dnsPolicy", "dnsConfig", "hostAliases"),
)
_IDENTITY_FIELDS = ("runAsUser", "runAsGroup", "fsGroup", "fsGroupChangePolicy", "supplementalGroups")
_OWN_CONTAINER_FIELDS = (
    *("name", "imagePullPolicy", "envFrom", "resources", "lifecycle", "startupProbe", "readinessProbe"),
    "livenessProbe",
)
_CONTAINER_FIELDS = (
    *_OWN_CONTAINER_FIELDS,
    *("image", "command", "args", "env", "workingDir", "volumeMounts", "ports", "restartPolicy"),
)


def check_pod(pod: PodOverrides, path: FieldPath, namespace: str, settings: Settings) -> None:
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
            check_host_path(str(dig(volume, "hostPath", "path")), where, settings)
    for name in pod.annotations:
        if name.startswith(_APPARMOR_PREFIX):
            raise InvalidResource((*path, "annotations", name), "is refused, since it can lift a pod's confinement")
    if pod.host_network:
        require(settings, "host-network", (*path, "hostNetwork"))
    if pod.service_account_name:
        require(settings, f"service-account={namespace}/{pod.service_account_name}", (*path, "serviceAccountName"))
    _check_pod_affinity(dig(pod.affinity, "podAffinity", default={}), (*path, "affinity", "podAffinity"))
    _check_patch(pod.patch, (*path, "patch"))


def require(settings: Settings, privilege: str, path: FieldPath) -> None:
    if not settings.allows(privilege):
        raise InvalidResource(path, f"is not allowed; add {privilege} to the operator chart's `allow` (--allow)")


def check_host_path(host_path: str, path: FieldPath, settings: Settings) -> None:
    if not settings.allows_host_path(host_path):
        allowed = ", ".join(settings.allowed_host_paths) or "none"
        raise InvalidResource(
            path,
            f"{host_path} is not under an allowed host path ({allowed}); "
            "add it to the operator chart's allowedHostPaths (--allow-host-path)",
        )


def _check_pod_affinity(affinity: Any, path: FieldPath) -> None:
    """A group's own term is added to it, before the API server has seen it."""
    _expect(dict, affinity, path)
    _expect(list, dig(affinity, REQUIRED_TERMS, default=[]), (*path, REQUIRED_TERMS))


def _check_patch(patch: Manifest, path: FieldPath) -> None:
    refuse_unknown_fields(patch, _PATCH_FIELDS, path)
    identity = _expect(dict, patch.get("securityContext", {}), (*path, "securityContext"))
    refuse_unknown_fields(identity, _IDENTITY_FIELDS, (*path, "securityContext"))
    if identity.get("runAsUser") == 0:
        raise InvalidResource((*path, "securityContext", "runAsUser"), "must not be root")
    for field in ("containers", "initContainers"):
        for index, container in enumerate(_expect(list, patch.get(field, []), (*path, field))):
            where = (*path, field, index)
            name = _expect(str, _expect(dict, container, where).get("name"), (*where, "name"))
            refuse_unknown_fields(container, _OWN_CONTAINER_FIELDS if name == CONTAINER else _CONTAINER_FIELDS, where)
            _expect(dict, container.get("resources", {}), (*where, "resources"))
            if name == CONTAINER:
                refuse_unknown_fields(container.get("resources", {}), ("claims",), (*where, "resources"))
            for hook in container.keys() & {"lifecycle", "startupProbe", "readinessProbe", "livenessProbe"}:
                _refuse_host(container[hook], (*where, hook))
            for number, port in enumerate(_expect(list, container.get("ports", []), (*where, "ports"))):
                at = (*where, "ports", number)
                refuse_unknown_fields(_expect(dict, port, at), ("name", "containerPort", "protocol"), at)


def _refuse_host(value: Any, path: FieldPath) -> None:
    for key, item in value.items() if isinstance(value, dict) else ():
        if key == "host":
            raise InvalidResource((*path, key), "is refused, since the kubelet would call that address from its node")
        _refuse_host(item, (*path, key))


def _expect(kind: type, value: Any, path: FieldPath) -> Any:
    if not isinstance(value, kind):
        raise InvalidResource(path, f"must be a {_KIND_NAMES[kind]}, not {value!r}")
    return value
