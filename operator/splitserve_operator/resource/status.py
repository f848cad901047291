"""What the operator reports about an InferenceService and a PodSet."""

from typing import Literal

from pydantic import ConfigDict, Field

from splitserve_operator.resource.schema import Schema


class Report(Schema):
    """Built in Python, and read back from statuses that another release may have written."""

    model_config = ConfigDict(populate_by_name=True, extra="ignore")


class Condition(Report):
    type: str = Field(description="Available, Ready, Reconciling or Stalled.")
    status: Literal["True", "False"]
    reason: str
    message: str
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    observed_generation: int


class Counts(Report):
    replicas: int = Field(description="How many there should be. A group of pods counts as one.")
    ready_replicas: int = Field(description="How many serve, of any revision.")
    updated_replicas: int = Field(description="How many are of the requested revision.")
    summary: str = Field(description="Ready and wanted ones, as in 1/2.")


Phase = Literal["Untested", "Canary", "Accepted", "Retiring"]


class RevisionStatus(Report):
    role: str
    revision: str
    phase: Phase = Field(
        description="Untested until KV has moved through it, then Canary if there are steps. "
        "Retiring is a canary that a later edit has overtaken."
    )
    ready_replicas: int
    traffic_percent: int = Field(description="Its share of the role's new requests.")
    commit: str | None = Field(default=None, description="Of the model on the hub.")
    draft_commit: str | None = Field(default=None, description="Of the draft on the hub.")


class CanaryStatus(Report):
    revisions: list[str] = Field(description="The requested ones when it began.")
    rules: str = Field(description="A hash of the rules by which it is judged.")
    step: int = Field(description="The index of the step in spec.rollout.steps.")
    since: str | None = Field(default=None, description="Since when it has had the step's whole share.")
    failure: str | None = Field(default=None, description="Why it has lost its traffic.")


class TransportStatus(Report):
    name: str = Field(description="cuda_ipc, nixl, mooncake or tcp.")
    reason: str = Field(description="Why no better one is in use.")


class ServiceStatus(Report):
    # With no default, kstatus would take a resource that the operator has not seen yet for a healthy one.
    observed_generation: int = Field(default=-1, description="The generation that this status describes.")
    conditions: list[Condition] = Field(
        default=[], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    url: str | None = Field(default=None, description="Where clients in the cluster reach the service.")
    prefill: Counts | None = None
    decode: Counts | None = None
    router: Counts | None = None
    revisions: list[RevisionStatus] = Field(default=[], description="Those that are requested or still have pods.")
    canary: CanaryStatus | None = None
    transports: list[TransportStatus] = Field(default=[], description="How KV moves from prefill to decode.")
    idle: bool = Field(default=False, description="The workers are stopped until a request comes.")


class PodSetStatus(Report):
    observed_generation: int = Field(default=-1, description="The generation that this status describes.")
    replicas: int | None = Field(default=None, description="How many slots have a worker.")
    ready_replicas: int | None = Field(default=None, description="How many slots have a worker that serves.")
    updated_replicas: int | None = Field(
        default=None, description="How many slots have a worker of the requested revision."
    )
    selector: str | None = Field(default=None, description="For autoscalers. It selects one pod of each worker.")
    proven_revision: str | None = Field(default=None, description="The last revision that served in every slot.")
    settled_since: str | None = Field(default=None, description="Since when no pod has been starting or leaving.")
    last_incarnation: int | None = Field(default=None, description="The highest number that a whole worker has had.")
