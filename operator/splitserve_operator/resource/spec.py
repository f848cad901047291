"""What a user may write in an InferenceService. The CRD is generated from these models."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from splitserve.options.groups import RoutingOptions
from splitserve.options.parallel import RoutingPolicy
from splitserve_operator.resource.pods import PodOverrides
from splitserve_operator.resource.rules import Autoscaling, DecodeScaling, IdleSpec, PrefillScaling, RolloutSpec
from splitserve_operator.resource.schema import MAX_REPLICAS, Opaque, Replicas, Schema, Text, cel
from splitserve_operator.resource.shape import Parallelism, Shape, Size
from splitserve_operator.settings import Accelerator

WorkerRole = Literal["prefill", "decode"]
WORKER_ROLES: tuple[WorkerRole, ...] = ("prefill", "decode")
Part = Literal["model", "model.draft"]  # by its path in the spec

# 36 leaves room, in a pod's 63-character host name, for the role, revision, slot and incarnation.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,34}[a-z0-9])?$"
NAME_ADVICE = "must be at most 36 lower-case letters, digits and dashes, start with a letter and not end with a dash"
_HUB_PATTERN = "hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[-A-Za-z0-9_.]+(/[-A-Za-z0-9_./]+[.]gguf)?)?"
URI_PATTERN = f"^({_HUB_PATTERN}|(pvc|s3)://[a-z0-9][-a-z0-9.]*(/.*)?|file:///.+)$"
URI_FORMS = "hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH"
URI_ADVICE = f"must be {URI_FORMS}, with no .. in it"
ADAPTER_NAME_PATTERN = "^[A-Za-z0-9_][-A-Za-z0-9_./]*$"
MAX_ADAPTERS = 100
COUNT_ADVICE = "replicas and autoscaling exclude each other, or Git and the autoscaler would undo each other's work"
REVISION_ADVICE = "revision applies only to an hf:// URI"


class NameRef(Schema):
    name: Text = Field(description="The name of a Secret in the service's namespace.")


class KeyRef(NameRef):
    key: Text = Field(default="api-key", description="The entry of the Secret that holds the key.")


class CacheSpec(Schema):
    claim_name: Text = Field(description="A claim that all workers can write to.")


class Located(Schema):
    model_config = ConfigDict(
        json_schema_extra=cel("!has(self.revision) || self.uri.startsWith('hf://')", REVISION_ADVICE)
    )

    uri: Text = Field(
        description=f"Where the weights are: {URI_FORMS}.",
        json_schema_extra=cel(f"self.matches('{URI_PATTERN}') && !(self + '/').contains('/../')", URI_ADVICE),
    )
    revision: Text | None = Field(default=None, description="The hub branch, tag or commit.")

    @field_validator("uri")
    @classmethod
    def _check_uri(cls, uri: str) -> str:
        if not re.fullmatch(URI_PATTERN, uri) or "/../" in uri + "/":
            raise ValueError(f"{uri!r} {URI_ADVICE}")
        return uri

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if self.revision and self.scheme != "hf":
            raise ValueError(REVISION_ADVICE)
        return self

    @property
    def scheme(self) -> str:
        return self.uri.partition("://")[0]

    @property
    def location(self) -> str:
        return self.uri.partition("://")[2]

    @property
    def mounted_uri(self) -> str:
        """What workers mount for weights on a volume."""
        return f"pvc://{self.location.partition('/')[0]}" if self.scheme == "pvc" else self.uri.rstrip("/")


class AdapterSpec(Located):
    name: str = Field(pattern=ADAPTER_NAME_PATTERN, max_length=128, description="What requests call it.")
    pinned: bool = Field(default=False, description="Never evict it from the device.")


class ModelSpec(Located):
    name: Text | None = Field(
        default=None,
        description="The model's name in the API. Default: the hub repository, or else the service's name.",
    )
    secret_ref: NameRef | None = Field(
        default=None,
        description="A Secret whose entries become the workers' environment, such as HF_TOKEN. Its ca.crt is trusted.",
    )
    cache: CacheSpec | None = Field(default=None, description="Keeps downloads and compiled kernels between pods.")
    adapters: Annotated[list[AdapterSpec], Field(max_length=MAX_ADAPTERS)] | None = Field(
        default=None,
        description="LoRA adapters. Once the field is there, even as an empty list, edits of it replace no pod.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    draft: Located | None = Field(default=None, description="A draft model, which turns speculative decoding on.")

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        names = [adapter.name for adapter in self.adapters or ()]
        for adapter in self.adapters or ():
            if names.count(adapter.name) > 1:
                raise ValueError(f"two adapters are named {adapter.name!r}")
            if adapter.scheme in ("pvc", "file") and not f"{adapter.uri}/".startswith(f"{self.mounted_uri}/"):
                raise ValueError(
                    f"the adapter {adapter.name!r} is on a volume that the workers do not mount; "
                    "put it on the model's claim or in its folder, or use hf:// or s3://"
                )
        return self

    @property
    def parts(self) -> dict[Part, Located]:
        """The weights that a worker loads as it starts."""
        return {"model": self, "model.draft": self.draft} if self.draft else {"model": self}


class RuntimeSpec(Schema):
    image: Text | None = Field(
        default=None, description="The image of workers and routers. Default: the operator chart's."
    )
    image_pull_secrets: list[NameRef] = Field(default=[], description="Secrets with which to pull that image.")
    accelerator: Accelerator | None = Field(
        default=None, description="What workers run on. Default: the operator chart's."
    )
    options: Opaque = Field(
        default={}, description="Flags of `splitserve serve`, without their dashes, for both roles."
    )


class RoleSpec(Schema):
    model_config = ConfigDict(json_schema_extra=cel("!(has(self.replicas) && has(self.autoscaling))", COUNT_ADVICE))

    replicas: Replicas | None = Field(
        default=None,
        description="Copied to the role's PodSet whenever it changes. Without it, a new PodSet starts at 1.",
    )
    parallelism: Parallelism = Field(default=Parallelism(), description="How a worker spreads over several GPUs.")
    gpus_per_pod: Size | None = Field(
        default=None,
        description="The ranks in each pod, also on CPUs. Default: all. Fewer make a worker a group of pods.",
    )
    options: Opaque = Field(default={}, description="Flags for this role alone. They win over runtime.options.")
    pod: PodOverrides = Field(default=PodOverrides(), description="Changes to this role's pods.")
    autoscaling: Autoscaling | None = None

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.replicas is not None and self.autoscaling is not None:
            raise ValueError(COUNT_ADVICE)
        return self


class PrefillSpec(RoleSpec):
    autoscaling: PrefillScaling | None = Field(default=None, description="Follow the tokens that wait.")


class DecodeSpec(RoleSpec):
    autoscaling: DecodeScaling | None = Field(default=None, description="Follow the use of the KV pools.")


class RouterSpec(Schema):
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = Field(default=1, description="The number of routers.")
    policy: RoutingPolicy = Field(default=RoutingOptions.policy, description="Which worker gets a request.")
    min_remote_prefill_tokens: Annotated[int, Field(ge=0, le=2**31 - 1)] = Field(
        default=RoutingOptions.min_remote_prefill_tokens,
        description="A decode worker that lacks fewer of a prompt's tokens than this computes them by itself.",
    )
    api_key_secret_ref: KeyRef | None = Field(default=None, description="The bearer key that clients must send.")
    tls_secret_ref: NameRef | None = Field(default=None, description="A Secret with tls.crt and tls.key.")
    pod: PodOverrides = Field(default=PodOverrides(), description="Changes to the routers' pods.")


class GatewayRef(Schema):
    name: Text = Field(description="The Gateway's name.")
    namespace: Text | None = Field(default=None, description="Default: the service's.")
    section_name: Text | None = Field(default=None, description="One of its listeners. Default: all.")
    hostnames: list[Text] = Field(default=[], description="The hosts that lead to this service. Default: all.")


class RdmaSpec(Schema):
    resource: Text = Field(description="The device plugin's resource, such as rdma/ib. Each worker asks for one.")
    attachment: Text | None = Field(default=None, description="A NetworkAttachmentDefinition to join.")
    required: bool = Field(default=False, description="Stall a revision whose KV moves by TCP.")


class NetworkSpec(Schema):
    isolate: bool = Field(default=False, description="Let only the service's own pods reach the workers.")
    gateway_ref: GatewayRef | None = Field(default=None, description="Make an HTTPRoute from this Gateway.")
    rdma: RdmaSpec | None = Field(default=None, description="Give the workers an RDMA device.")


class SchedulingSpec(Schema):
    queue: Text | None = Field(default=None, description="The Kueue LocalQueue that admits the workers.")
    group_topology_key: Text | None = Field(
        default=None, description="A label of nodes, such as a rack's. The pods of a group run where it has one value."
    )


class MonitoringSpec(Schema):
    pod_monitor: bool = Field(description="Make PodMonitors for the Prometheus Operator.")
    labels: dict[str, str] = Field(default={}, description="Those by which your Prometheus selects PodMonitors.")


class ServiceSpec(Schema):
    model: ModelSpec = Field(description="The model to serve.")
    runtime: RuntimeSpec = Field(default=RuntimeSpec(), description="What all pods of the service share.")
    prefill: PrefillSpec | None = Field(
        default=None, description="Workers that read prompts. Without them, decode serves alone."
    )
    decode: DecodeSpec = Field(description="Workers that generate answers.")
    router: RouterSpec = Field(default=RouterSpec(), description="The pods that clients talk to.")
    rollout: RolloutSpec = Field(default=RolloutSpec(), description="How workers are replaced.")
    idle: IdleSpec | None = Field(default=None, description="Stop all workers while no request comes.")
    scheduling: SchedulingSpec = Field(default=SchedulingSpec(), description="How workers get their nodes.")
    network: NetworkSpec = Field(default=NetworkSpec(), description="How the pods are reached, and by whom.")
    monitoring: MonitoringSpec | None = Field(default=None, description="How metrics are collected.")
    paused: bool = Field(default=False, description="Apply no edit, and let a rollout stand still.")

    @property
    def roles(self) -> dict[WorkerRole, RoleSpec]:
        return {role: getattr(self, role) for role in WORKER_ROLES if getattr(self, role) is not None}

    def shape_of(self, role: WorkerRole) -> Shape:
        return Shape.of(role, self.roles[role].parallelism, self.roles[role].gpus_per_pod)


class PodSetSpec(Schema):
    """It has the service's rules as they were last applied, so they hold while that is paused or invalid."""

    replicas: Replicas = Field(description="The number of workers. `kubectl scale` and autoscalers may change it.")
    revision: Text = Field(description="The revision that the workers should run. The operator sets it.")
    rollout: RolloutSpec = Field(default=RolloutSpec(), description="Copied from the service.")
    autoscaling: Opaque | None = Field(default=None, description="Copied from the service.")
    idle: IdleSpec | None = Field(default=None, description="Copied from the service.")
    requires_rdma: bool = Field(default=False, description="Copied from the service.")
