"""One service's identity: the names, labels and ownership of all its objects."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from splitserve.protocol.service import ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import API_VERSIONS, OPTIONAL_API_VERSIONS, Manifest, name_of
from splitserve_operator.resource.options import role_options
from splitserve_operator.resource.spec import ServiceSpec, WorkerRole
from splitserve_operator.settings import Accelerator, Settings


@dataclass(frozen=True, eq=False)  # hashed by identity, so that what is derived from one can be cached
class Service:
    """A valid InferenceService, with the administrator's defaults behind it."""

    resource: Manifest
    spec: ServiceSpec
    settings: Settings

    @property
    def name(self) -> str:
        return name_of(self.resource)

    @property
    def namespace(self) -> str:
        return str(self.resource["metadata"]["namespace"])

    @property
    def image(self) -> str:
        return self.spec.runtime.image or self.settings.runtime_image

    @property
    def accelerator(self) -> Accelerator:
        return self.spec.runtime.accelerator or self.settings.accelerator

    @property
    def served_model_name(self) -> str:
        model = self.spec.model
        return model.name or (model.location if model.scheme == "hf" else self.name)

    @cached_property
    def options(self) -> dict[WorkerRole, dict[str, Any]]:
        """Those that the user set."""
        return {role: role_options(self.spec, role) for role in self.spec.roles}

    def child(self, kind: str, name: str, role: str | None = None, **fields: Any) -> Manifest:
        return owned_object(self.resource, kind, name, labels_for(self.name, role), **fields)


def part_name(service_name: str, role: str) -> str:
    """The name of a role's PodSet, or of the router's Deployment and account."""
    return f"{service_name}-{role}"


def secret_name(service_name: str) -> str:
    return f"{service_name}-cluster"


def selector_for(service_name: str, role: str) -> dict[str, str]:
    return {SERVICE_LABEL: service_name, ROLE_LABEL: role}


def labels_for(service_name: str, role: str | None) -> dict[str, str]:
    """None of the resource's own labels are copied: Argo CD would take a child with them for its own."""
    identity = selector_for(service_name, role) if role else {SERVICE_LABEL: service_name}
    return {"app.kubernetes.io/managed-by": "splitserve"} | identity


def owned_object(owner: Manifest, kind: str, name: str, labels: dict[str, str], **fields: Any) -> Manifest:
    """An object that Kubernetes deletes when `owner` goes."""
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": name_of(owner),
        "uid": owner["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    namespace = owner["metadata"]["namespace"]
    metadata = {"name": name, "namespace": namespace, "labels": labels, "ownerReferences": [reference]}
    return {"apiVersion": (API_VERSIONS | OPTIONAL_API_VERSIONS)[kind], "kind": kind, "metadata": metadata, **fields}
