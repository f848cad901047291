"""Reads all that belongs to one service."""

from collections.abc import Collection

from splitserve.protocol.service import SERVICE_LABEL
from splitserve_operator.controller.api import Api
from splitserve_operator.manifests import API_VERSIONS, KUEUE_GROUP, OPTIONAL_API_VERSIONS, Manifest, dig
from splitserve_operator.objects.service import secret_name
from splitserve_operator.planning.problems import EVENT_REASONS

# Secrets are only ever read by name, so the operator needs no right to list or watch them.
WATCHED_KINDS = tuple(kind for kind in API_VERSIONS if kind != "Secret")


def list_parts(api: Api, kind: str, namespace: str, service: str) -> list[Manifest]:
    return api.list(kind, namespace, label_selector=f"{SERVICE_LABEL}={service}")


def has_pod_starting(objects: list[Manifest]) -> bool:
    pods = (each for each in objects if each["kind"] == "Pod")
    return any(dig(pod, "status", "phase") == "Pending" and dig(pod, "spec", "nodeName") for pod in pods)


def find_missing_apis(api: Api) -> frozenset[str]:
    missing = {version for kind, version in OPTIONAL_API_VERSIONS.items() if not api.has_api(version, kind)}
    return frozenset(missing if api.has_api(KUEUE_GROUP) else {*missing, KUEUE_GROUP})


def read_parts(api: Api, namespace: str, service: str, missing_apis: Collection[str]) -> list[Manifest]:
    optional_kinds = [kind for kind, version in OPTIONAL_API_VERSIONS.items() if version not in missing_apis]
    objects = [each for kind in (*WATCHED_KINDS, *optional_kinds) for each in list_parts(api, kind, namespace, service)]
    if secret := api.get("Secret", namespace, secret_name(service)):
        objects.append({"kind": "Secret", "metadata": secret["metadata"]})
    for manifest in objects:
        manifest["metadata"].pop("managedFields", None)  # half of an object's size
    return objects + events_that_explain(api, namespace, objects)


def events_that_explain(api: Api, namespace: str, objects: list[Manifest]) -> list[Manifest]:
    """Those that `diagnose` needs, if a pod among `objects` has a node and has not started."""
    if not has_pod_starting(objects):
        return []
    selectors = (f"reason={reason}" for reason in EVENT_REASONS)
    return [event for selector in selectors for event in api.list("Event", namespace, field_selector=selector)]
