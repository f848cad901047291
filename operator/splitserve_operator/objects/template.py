"""What worker and router pods have in common, and how a user's `pod` section changes it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from splitserve.protocol.service import HTTP_PORT_NAME
from splitserve_operator.manifests import CONTAINER, Manifest
from splitserve_operator.objects.service import Service, labels_for, secret_name, selector_for
from splitserve_operator.resource.pods import PodOverrides

HTTP_PORT = 30000
SECRET_FOLDER = "/var/run/splitserve/cluster"
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_USER_ID = 65532
_EXIT_MARGIN_S = 15
_START_PATIENCE_S = 24 * 3600  # a restart would only begin the download anew, and the status tells of a slow start
# On top of the 50 s in which Kubernetes notices that a node is lost. Its own default is five minutes.
_LOST_NODE_PATIENCE_S = 20
_LOST_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


@dataclass(frozen=True)
class Mount:
    """A volume, and where the container sees it."""

    name: str
    path: str
    source: Manifest
    read_only: bool = True


@dataclass(frozen=True)
class Workload:
    """What sets one role's pods apart."""

    role: str
    argv: list[str]
    drain_timeout_s: float
    mounts: Sequence[Mount] = ()
    ports: dict[str, int] = field(default_factory=dict)
    usual_requests: dict[str, str] = field(default_factory=dict)  # each unless the user names that resource
    limits: dict[str, int] = field(default_factory=dict)
    tolerations: Sequence[Manifest] = ()
    env: Sequence[Manifest] = ()
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    capabilities: Sequence[str] = ()
    has_tls: bool = False
    container_fields: Manifest = field(default_factory=dict)
    pod_fields: Manifest = field(default_factory=dict)


def pod_template(service: Service, workload: Workload, overrides: PodOverrides) -> Manifest:
    """A pod that meets the `restricted` Pod Security level, unless it asks for what needs the allow-list."""
    usual_mounts = [
        Mount("cluster-secret", SECRET_FOLDER, {"secret": {"secretName": secret_name(service.name)}}),
        Mount("tmp", "/tmp", {"emptyDir": {}}, read_only=False),
        Mount("cache", "/cache", {"emptyDir": {}}, read_only=False),
    ]
    mounts = list({mount.name: mount for mount in (*usual_mounts, *workload.mounts)}.values())
    volumes = _merge("name", [{"name": mount.name, **mount.source} for mount in mounts], overrides.volumes)
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector_for(service.name, workload.role)},
    }
    writable = {mount.name for mount in mounts if not mount.read_only}
    # A new disk belongs to root. Only when needed, since this changes the group of the files on every writable claim.
    disk_owner = {"fsGroup": _USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    writes_to_disk = any(volume["name"] in writable and "emptyDir" not in volume for volume in volumes)
    spec = {
        "containers": [_container(service, workload, mounts, overrides)],
        "volumes": volumes,
        "imagePullSecrets": [secret.to_json() for secret in service.spec.runtime.image_pull_secrets],
        "nodeSelector": overrides.node_selector,
        "affinity": overrides.affinity,
        "tolerations": [*overrides.tolerations, *workload.tolerations, *_lost_node_tolerations(overrides)],
        "topologySpreadConstraints": [spread],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
            **(disk_owner if writes_to_disk else {}),
        },
        "enableServiceLinks": False,
        # As process 1, Python would ignore a SIGTERM that came before it had set a handler.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": int(workload.drain_timeout_s) + _EXIT_MARGIN_S,
        **({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"} if overrides.host_network else {}),
        **workload.pod_fields,
    }
    metadata = {
        "labels": overrides.labels | workload.labels | labels_for(service.name, workload.role),
        "annotations": workload.annotations | overrides.annotations,
    }
    return {"metadata": metadata, "spec": _patched(_without_empty(spec), overrides.patch)}


def _lost_node_tolerations(overrides: PodOverrides) -> list[Manifest]:
    return [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_PATIENCE_S}
        for key in _LOST_NODE_TAINTS
        if not any(toleration.get("key") == key for toleration in overrides.tolerations)
    ]


def _patched(spec: Manifest, patch: Manifest) -> Manifest:
    """Containers are merged by name, and those that it adds are as confined as ours."""
    patched = _overlaid(spec, patch)
    for field_name in patch.keys() & {"containers", "initContainers"}:
        containers = {container["name"]: container for container in spec.get(field_name, [])}
        for container in patch[field_name]:
            base = containers.get(container["name"], {"securityContext": _confinement()})
            containers[container["name"]] = _overlaid(base, container)
        patched[field_name] = list(containers.values())
    return patched


def _overlaid(ours: Manifest, theirs: Manifest) -> Manifest:
    """Mappings are merged, a list of sources is extended, and all else is replaced."""
    merged = dict(ours)
    for key, value in theirs.items():
        if isinstance(value, dict) and isinstance(ours.get(key), dict):
            merged[key] = _overlaid(ours[key], value)
        else:
            merged[key] = ours.get(key, []) + value if key == "envFrom" and isinstance(value, list) else value
    return merged


def _confinement(capabilities: Sequence[str] = ()) -> Manifest:
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": _without_empty({"drop": ["ALL"], "add": list(capabilities)}),
    }


def _container(service: Service, workload: Workload, mounts: list[Mount], overrides: PodOverrides) -> Manifest:
    # The limit is rounded up to whole cores. With no limit, it is the node's count.
    cpu_limit = {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1"}}
    env: list[Manifest] = [
        {"name": "HOME", "value": "/cache"},  # the hub's, Triton's and CUDA's caches are all under it
        *({"name": name, "valueFrom": cpu_limit} for name in THREAD_COUNT_VARIABLES),
        *workload.env,
    ]
    probe = functools.partial(_probe, has_tls=workload.has_tls)
    own_mounts = [{"name": mount.name, "mountPath": mount.path, "readOnly": mount.read_only} for mount in mounts]
    given = overrides.resources
    usual_requests = {name: each for name, each in workload.usual_requests.items() if name not in given.limits}
    resources = {"requests": usual_requests | given.requests, "limits": workload.limits | given.limits}
    ports = {HTTP_PORT_NAME: HTTP_PORT} | workload.ports
    container = {
        "name": CONTAINER,
        "image": service.image,
        "command": ["splitserve"],
        "args": [word.replace("$", "$$") for word in workload.argv],  # the kubelet would expand $(NAME)
        "env": _merge("name", env, overrides.env),
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": _without_empty(resources),
        "volumeMounts": _merge("mountPath", own_mounts, overrides.volume_mounts),
        "startupProbe": probe("/health", period_s=2, patience_s=_START_PATIENCE_S),
        "readinessProbe": probe("/ready", period_s=2, patience_s=6),
        # A stuck worker finishes no request, so waiting out its drain would only keep it down for longer.
        "livenessProbe": probe("/health", period_s=10, patience_s=60)
        | {"terminationGracePeriodSeconds": _EXIT_MARGIN_S},
        # The last line that a failed process logged is how its cause reaches the service's status.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _confinement(workload.capabilities),
        **workload.container_fields,
    }
    return _without_empty(container)


def _probe(path: str, *, period_s: int, patience_s: int, has_tls: bool) -> Manifest:
    return {
        "httpGet": {"path": path, "port": HTTP_PORT_NAME} | ({"scheme": "HTTPS"} if has_tls else {}),
        "periodSeconds": period_s,
        "timeoutSeconds": 10,
        "failureThreshold": patience_s // period_s,
    }


def _merge(key: str, ours: list[Manifest], theirs: list[Manifest]) -> list[Manifest]:
    return list({entry[key]: entry for entry in (*ours, *theirs)}.values())


def _without_empty(fields: dict[str, Any]) -> Manifest:
    return {name: value for name, value in fields.items() if value not in ({}, [])}
