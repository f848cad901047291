"""What a router learns about its service: from pods and a ConfigMap in a cluster, or from a file under `up`."""

import msgspec

from splitserve.options.adapters import AdapterSource

SERVICE_STATE_VERSION = 1
SERVICE_STATE_KEY = "service.json"  # in the ConfigMap named after the service

SERVICE_LABEL = "splitserve.dev/service"
ROLE_LABEL = "splitserve.dev/role"  # prefill, decode or router
REVISION_LABEL = "splitserve.dev/revision"
DP_RANK_LABEL = "splitserve.dev/dp-rank"
FOLLOWER_LABEL = "splitserve.dev/follower"  # on all pods of a group but its leader, which alone takes requests
HTTP_PORT_NAME = "http"  # of the worker's container


class WorkerAddress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a worker is. Its role, rank and model come from its engines, over the authenticated link."""

    url: str
    terminating: bool = False  # it finishes what it has, and gets nothing new
    revision: str = ""


class Trial(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The revisions that are not trusted yet. They get a request only if it is their share, or nobody else can."""

    untested: tuple[str, ...] = ()  # to be probed
    canary: tuple[str, ...] = ()
    percent: int = 0  # of new requests, for the canary
    round: str = ""  # the scores start anew when this changes


class ServiceState(msgspec.Struct, frozen=True, kw_only=True):
    """Stored as JSON. It only grows, and readers skip fields that they do not know."""

    version: int = SERVICE_STATE_VERSION
    served_model_name: str | None = None
    workers: tuple[WorkerAddress, ...] = ()  # empty in a ConfigMap, since there the router watches the pods
    trial: Trial = Trial()
    is_idle: bool = False  # it has no workers until a request waits for one
    adapters: dict[str, tuple[AdapterSource, ...]] = {}  # for the workers to hold, by their revision
