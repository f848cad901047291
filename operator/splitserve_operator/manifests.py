"""Kubernetes objects as plain JSON, and the few questions that every part asks of them."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

Manifest = dict[str, Any]

GROUP = "splitserve.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

CONTAINER = "splitserve"  # of workers and routers

# Every kind that a service is made of, in any cluster.
API_VERSIONS = {
    "PodSet": API_VERSION,
    "ControllerRevision": "apps/v1",
    "Pod": "v1",
    "Secret": "v1",
    "ConfigMap": "v1",
    "ServiceAccount": "v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "Deployment": "apps/v1",
    "Service": "v1",
    "PodDisruptionBudget": "policy/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}
# Those that a cluster may lack.
OPTIONAL_API_VERSIONS = {"HTTPRoute": "gateway.networking.k8s.io/v1", "PodMonitor": "monitoring.coreos.com/v1"}
KUEUE_GROUP = "kueue.x-k8s.io"


def dig(value: Any, *path: str, default: Any = None) -> Any:
    """The value at `path`, or `default` if any step of it is missing."""
    for key in path:
        if not isinstance(value, dict) or (value := value.get(key)) is None:
            return default
    return value


def name_of(manifest: Manifest) -> str:
    return str(manifest["metadata"]["name"])


def label_of(manifest: Manifest, label: str) -> str:
    return str(dig(manifest, "metadata", "labels", label, default=""))


def condition_of(manifest: Manifest, condition_type: str) -> Manifest:
    """The status condition of that type, or an empty one."""
    conditions = dig(manifest, "status", "conditions", default=[])
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def has_condition(manifest: Manifest, condition_type: str) -> bool:
    """Whether it is there, and true."""
    return condition_of(manifest, condition_type).get("status") == "True"


def has_ended(pod: Manifest) -> bool:
    return dig(pod, "status", "phase") in ("Failed", "Succeeded")


def container_status(pod: Manifest) -> Manifest:
    statuses = dig(pod, "status", "containerStatuses", default=[])
    return next((status for status in statuses if status["name"] == CONTAINER), {})


def is_terminating(manifest: Manifest) -> bool:
    return dig(manifest, "metadata", "deletionTimestamp") is not None


def is_owned_by(manifest: Manifest, owner: Manifest) -> bool:
    references = dig(manifest, "metadata", "ownerReferences", default=[])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def digest(value: Any) -> str:
    """A short hash of JSON that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_since(stamp: str, now: datetime) -> float:
    return (now - datetime.fromisoformat(stamp)).total_seconds()
