"""The `pod` section of a role or of the router."""

from pydantic import Field, field_validator

from splitserve_operator.manifests import GROUP
from splitserve_operator.resource.schema import Opaque, Schema, Text, cel

RESERVED_KEY_ADVICE = f"keys under {GROUP}/ belong to the operator"
REQUIRED_TERMS = "requiredDuringSchedulingIgnoredDuringExecution"  # of an affinity


class Resources(Schema):
    requests: dict[str, int | str] = Field(default={}, description="As in a container.")
    limits: dict[str, int | str] = Field(default={}, description="As in a container.")


class PodOverrides(Schema):
    resources: Resources = Field(default=Resources(), description="The container's resources.")
    node_selector: dict[str, str] = Field(default={}, description="As in a pod.")
    tolerations: list[Opaque] = Field(default=[], description="As in a pod.")
    affinity: Opaque = Field(default={}, description="As in a pod.")
    env: list[Opaque] = Field(default=[], description="Variables to add, or to replace by name.")
    volumes: list[Opaque] = Field(default=[], description="Volumes to add, or to replace by name.")
    volume_mounts: list[Opaque] = Field(default=[], description="Mounts to add, or to replace by path.")
    labels: dict[str, str] = Field(
        default={},
        description="Labels to add.",
        max_length=64,
        json_schema_extra=cel(f"self.all(key, !key.startsWith('{GROUP}/'))", RESERVED_KEY_ADVICE),
    )
    annotations: dict[str, str] = Field(default={}, description="Annotations to add.")
    service_account_name: Text | None = Field(default=None, description="The operator's chart must allow it.")
    host_network: bool = Field(default=False, description="For workers. The operator's chart must allow it.")
    patch: Opaque = Field(default={}, description="Further fields of the pod's spec, merged last.")

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        if any(key.startswith(f"{GROUP}/") for key in labels):
            raise ValueError(RESERVED_KEY_ADVICE)
        return labels
