"""A role's PodSet, and the revisions that freeze its pod template."""

import functools
from collections.abc import Mapping

from splitserve.protocol.service import REVISION_LABEL
from splitserve_operator.manifests import GROUP, Manifest, dig, digest, name_of
from splitserve_operator.objects.service import Service, labels_for, owned_object, part_name
from splitserve_operator.objects.worker_template import worker_template
from splitserve_operator.resource.spec import Part, PodSetSpec, WorkerRole

DECLARED_REPLICAS_ANNOTATION = f"{GROUP}/declared-replicas"
COMMIT_KEYS: dict[Part, str] = {"model": "commit", "model.draft": "draftCommit"}  # in a ControllerRevision's data
TOPOLOGY_KEY = "groupTopologyKey"  # in a ControllerRevision's data


def intent_of(service: Service, role: WorkerRole) -> Manifest:
    """What the user asked of this role's pods.

    The operator's defaults and the way it renders a pod are left out, so upgrading it restarts no worker.
    """
    spec, shape = service.spec, service.spec.shape_of(role)
    # Only when set, so that they change the hash of no service without them.
    rare = {
        "network": spec.network.rdma and {"rdma": spec.network.rdma.to_json()},
        "scheduling": {
            field: value
            for field, value in spec.scheduling.to_json().items()
            if shape.is_group or field != TOPOLOGY_KEY
        },
        "parallelism": spec.roles[role].parallelism.to_json(),
        "gpusPerPod": shape.is_group and shape.ranks_per_pod,
    }
    return {
        "model": {field: value for field, value in spec.model.to_json().items() if field != "adapters"},
        "runtime": {field: value for field, value in spec.runtime.to_json().items() if field != "options"},
        "options": service.options[role],
        "pod": spec.roles[role].pod.to_json(),
    } | {section: values for section, values in rare.items() if values}


@functools.lru_cache(maxsize=8)  # a plan asks many times
def revision_of(service: Service, role: WorkerRole) -> str:
    return digest([role, *intent_of(service, role).values()])


def pod_set(service: Service, role: WorkerRole, existing: Manifest | None) -> Manifest:
    """The resource's count is copied only when it changes, so whoever scaled last wins, be it Git or an autoscaler."""
    declared, scaling = service.spec.roles[role].replicas, service.spec.roles[role].autoscaling
    replicas = dig(existing, "spec", "replicas", default=scaling.min if scaling else 1)
    if declared is not None and str(declared) != declared_replicas(existing):
        replicas = declared
    spec = PodSetSpec.model_construct(
        replicas=replicas,
        revision=revision_of(service, role),
        rollout=service.spec.rollout,
        autoscaling=scaling and scaling.to_json(),
        idle=service.spec.idle,
        requires_rdma=bool(service.spec.network.rdma and service.spec.network.rdma.required),
    ).to_json()
    manifest = service.child("PodSet", part_name(service.name, role), role, spec=spec)
    if declared is not None:
        manifest["metadata"]["annotations"] = {DECLARED_REPLICAS_ANNOTATION: str(declared)}
    return manifest


def declared_replicas(pod_set: Manifest | None) -> str:
    return str(dig(pod_set, "metadata", "annotations", DECLARED_REPLICAS_ANNOTATION, default=""))


def controller_revision(
    service: Service, role: WorkerRole, owner: Manifest, number: int, commits: Mapping[Part, str]
) -> Manifest:
    revision = revision_of(service, role)
    labels = labels_for(service.name, role) | {REVISION_LABEL: revision}
    data = {"version": 1, "template": worker_template(service, role, commits)}
    data |= {COMMIT_KEYS[part]: commit for part, commit in commits.items()}
    if service.spec.shape_of(role).is_group and (key := service.spec.scheduling.group_topology_key):
        data[TOPOLOGY_KEY] = key
    return owned_object(owner, "ControllerRevision", f"{name_of(owner)}-{revision}", labels, revision=number, data=data)


def commits_of(revision: Manifest | None) -> dict[Part, str]:
    return {part: commit for part, key in COMMIT_KEYS.items() if (commit := dig(revision, "data", key))}
