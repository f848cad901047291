"""The Kubernetes Event that a change of status is worth, for `kubectl describe` and for alerts."""

from datetime import datetime

from splitserve_operator.manifests import Manifest, condition_of, name_of, timestamp

_UNTOLD_REASONS = ("Applying",)  # it lasts a moment, and the next reason says more


def event_for(resource: Manifest, status: Manifest, now: datetime) -> Manifest | None:
    """`resource` still has the status before this one. A new message alone is not news."""
    before, (is_stalled, reason) = _gist(resource), _gist(after := {"status": status})
    if before == (is_stalled, reason) or reason is None or reason in _UNTOLD_REASONS:
        return None
    metadata = resource["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{name_of(resource)}-", "namespace": metadata["namespace"]},
        "involvedObject": {field: resource[field] for field in ("apiVersion", "kind")}
        | {field: metadata[field] for field in ("name", "namespace", "uid")},
        "type": "Warning" if is_stalled or reason in ("Crashed", "OutOfMemory", "PodFailed", "NodeLost") else "Normal",
        "reason": reason,
        "message": condition_of(after, "Ready")["message"],
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
        "source": {"component": "splitserve-operator"},
    }


def _gist(resource: Manifest) -> tuple[bool, str | None]:
    return bool(condition_of(resource, "Stalled")), condition_of(resource, "Ready").get("reason")
