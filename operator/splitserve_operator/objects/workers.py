"""A role's PodSet, the revisions that freeze its pod template, and the pods made from them."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from splitserve.options import ServeOptions, from_mapping, to_argv
from splitserve.options.adapters import AdapterSource
from splitserve.protocol.service import DP_RANK_LABEL, HTTP_PORT_NAME, REVISION_LABEL
from splitserve_operator.manifests import GROUP, Manifest, dig, digest, label_of, name_of
from splitserve_operator.objects.groups import (
    DP_SIZE_LABEL,
    GROUP_SIZE_LABEL,
    NODE_RANK_LABEL,
    QUEUE_LABEL,
    RENDEZVOUS_PORT,
    join_group,
    rendezvous_host,
    size_label,
)
from splitserve_operator.objects.secret import CLUSTER_SECRET_KEY, SECRET_UID_ANNOTATION, WORKER_API_KEY
from splitserve_operator.objects.service import Service, labels_for, owned_object, part_name
from splitserve_operator.objects.template import HTTP_PORT, SECRET_FOLDER, Mount, Workload, pod_template
from splitserve_operator.resource.options import PATH_OPTIONS, REVISION_OPTIONS, role_options
from splitserve_operator.resource.spec import AdapterSpec, Located, ModelSpec, Part, PodSetSpec, RdmaSpec, WorkerRole

ENGINE_PORT = 30001
BOOTSTRAP_PORT = 8998
GPU_RESOURCE = "nvidia.com/gpu"
SLOT_LABEL = f"{GROUP}/slot"
INCARNATION_LABEL = f"{GROUP}/incarnation"
BOOTSTRAP_PORT_LABEL = f"{GROUP}/bootstrap-port"
BOOTSTRAP_PORT_ANNOTATION = "sglang.ai/bootstrap-port"
DECLARED_REPLICAS_ANNOTATION = f"{GROUP}/declared-replicas"
COMMIT_KEYS: dict[Part, str] = {"model": "commit", "model.draft": "draftCommit"}  # in a ControllerRevision's data
_MODEL_FOLDER = "/model"
_DRAFT_FOLDER = "/draft"
# On a node's own network: below the ports that Kubernetes and Linux hand out.
_HOST_PORTS = range(20000, 29997, 3)
_PORT_FLAGS = {
    "http": "port",
    "engine": "engine-port",
    "bootstrap": "disaggregation-bootstrap-port",
    "move": "move-port",
}
_TOPOLOGY_KEY = "groupTopologyKey"  # in a ControllerRevision's data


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
            if shape.is_group or field != _TOPOLOGY_KEY
        },
        "parallelism": spec.roles[role].parallelism.to_json(),
        "gpusPerPod": shape.is_group and shape.ranks_per_pod,
    }
    return {
        "model": {field: value for field, value in spec.model.to_json().items() if field != "adapters"},
        "runtime": {field: value for field, value in spec.runtime.to_json().items() if field != "options"},
        "options": role_options(spec, role),
        "pod": spec.roles[role].pod.to_json(),
    } | {section: values for section, values in rare.items() if values}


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
        data[_TOPOLOGY_KEY] = key
    return owned_object(owner, "ControllerRevision", f"{name_of(owner)}-{revision}", labels, revision=number, data=data)


def commits_of(revision: Manifest | None) -> dict[Part, str]:
    return {part: commit for part, key in COMMIT_KEYS.items() if (commit := dig(revision, "data", key))}


def worker_pods(owner: Manifest, revision: Manifest, *, slot: int, incarnation: int, secret_uid: str) -> list[Manifest]:
    """One worker's, by node rank: the frozen template, plus all that differs from one pod to the next."""
    name = f"{name_of(revision)}-{slot}-{incarnation}"
    labels = {
        REVISION_LABEL: label_of(revision, REVISION_LABEL),
        SLOT_LABEL: str(slot),
        DP_RANK_LABEL: str(slot * size_label(revision, DP_SIZE_LABEL)),
        INCARNATION_LABEL: str(incarnation),
    }
    pods = []
    for node_rank in range(size_label(revision, GROUP_SIZE_LABEL)):
        template = copy.deepcopy(revision["data"]["template"])
        own_labels = template["metadata"]["labels"] | labels | {NODE_RANK_LABEL: str(node_rank)}
        pod = owned_object(
            owner, "Pod", f"{name}-{node_rank}" if node_rank else name, own_labels, spec=template["spec"]
        )
        pod["metadata"]["annotations"] = template["metadata"]["annotations"] | {SECRET_UID_ANNOTATION: secret_uid}
        pod["spec"]["containers"][0]["args"] += to_argv(ServeOptions, {"replica_slot": slot})
        if node_rank:
            _keep_only_http_port(pod)
        if pod["spec"].get("hostNetwork"):
            _take_host_ports(pod)
        pods.append(pod)
    if len(pods) > 1:
        _connect(pods, revision["data"].get(_TOPOLOGY_KEY))
    return pods


def _connect(pods: list[Manifest], topology_key: str | None) -> None:
    ports = {port["name"]: port["containerPort"] for port in pods[0]["spec"]["containers"][0]["ports"]}
    for node_rank, pod in enumerate(pods):
        join_group(pod, name_of(pods[0]), topology_key)
        options = {"node_rank": node_rank, "dist_init_addr": f"{rendezvous_host(pod)}:{ports['rendezvous']}"}
        pod["spec"]["containers"][0]["args"] += to_argv(ServeOptions, options)


def _keep_only_http_port(follower: Manifest) -> None:
    container = follower["spec"]["containers"][0]
    container["ports"] = [port for port in container["ports"] if port["name"] == HTTP_PORT_NAME]
    follower["metadata"]["labels"].pop(BOOTSTRAP_PORT_LABEL, None)
    follower["metadata"]["annotations"].pop(BOOTSTRAP_PORT_ANNOTATION, None)


def _take_host_ports(pod: Manifest) -> None:
    """Each pod draws its own. The scheduler sees them, and a worker whose draw is taken is replaced by another."""
    container, draw = pod["spec"]["containers"][0], int(digest([pod["metadata"]["namespace"], name_of(pod)]), 16)
    for number, port in enumerate(container["ports"], start=_HOST_PORTS[draw % len(_HOST_PORTS)]):
        port["containerPort"] = port["hostPort"] = number
        if port["name"] in _PORT_FLAGS:
            flag = f"--{_PORT_FLAGS[port['name']]}="
            container["args"] = [f"{flag}{number}" if word.startswith(flag) else word for word in container["args"]]
        if port["name"] == "bootstrap":
            _publish_bootstrap_port(pod, number)


def _publish_bootstrap_port(template: Manifest, port: int) -> None:
    template["metadata"]["labels"][BOOTSTRAP_PORT_LABEL] = str(port)
    template["metadata"]["annotations"][BOOTSTRAP_PORT_ANNOTATION] = str(port)


def worker_template(service: Service, role: WorkerRole, commits: Mapping[Part, str] | None = None) -> Manifest:
    """`commits` are what branches and tags stood for when the rollout began."""
    model, on_gpu, overrides = service.spec.model, service.accelerator == "gpu", service.spec.roles[role].pod
    shape = service.spec.shape_of(role)
    options: dict[str, Any] = {}
    mounts: list[Mount] = []
    for part, weights in model.parts.items():
        # A pod that has one claim as two volumes never starts.
        folder = _MODEL_FOLDER if weights.mounted_uri == model.mounted_uri else _DRAFT_FOLDER
        options[PATH_OPTIONS[part]], needed = _source(weights, folder)
        options[REVISION_OPTIONS[part]] = (commits or {}).get(part, weights.revision)
        mounts += [mount for mount in needed if mount not in mounts]
    if model.cache:
        claim = {"persistentVolumeClaim": {"claimName": model.cache.claim_name}}
        mounts.append(Mount("cache", "/cache", claim, read_only=False))
    if shape.num_ranks > 1:  # NCCL needs more than a container's 64 MB
        mounts.append(Mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}, read_only=False))
    options |= {
        "served_model_name": service.served_model_name,
        "device": "cuda" if on_gpu else "cpu",
        "disaggregation_mode": role,
        "host": "0.0.0.0",
        "port": HTTP_PORT,
        "engine_port": ENGINE_PORT,
        "cluster_secret_file": f"{SECRET_FOLDER}/{CLUSTER_SECRET_KEY}",
        "api_key_file": f"{SECRET_FOLDER}/{WORKER_API_KEY}",
        "disable_weight_updates": True,
    }
    ports = {"engine": ENGINE_PORT}
    if role == "prefill":
        options["disaggregation_bootstrap_port"] = ports["bootstrap"] = BOOTSTRAP_PORT
    else:
        options["move_port"] = ports["move"] = BOOTSTRAP_PORT
    if shape.is_group:
        ports["rendezvous"] = RENDEZVOUS_PORT
    rdma, queue, account = service.spec.network.rdma, service.spec.scheduling.queue, overrides.service_account_name
    if rdma and rdma.required:
        options["disaggregation_transfer_backend"] = "nixl"
    options |= role_options(service.spec, role)
    sizes = {GROUP_SIZE_LABEL: shape.num_pods, DP_SIZE_LABEL: shape.num_engines}
    workload = Workload(
        role=role,
        argv=["serve", *to_argv(ServeOptions, options | shape.options)],
        drain_timeout_s=from_mapping(ServeOptions, options | shape.sizes).http.drain_timeout,
        mounts=mounts,
        ports=ports,
        # With none, a busy node would starve it until it counts as stuck. Each GPU needs a core to feed it.
        usual_requests={"cpu": str(shape.ranks_per_pod) if on_gpu else "100m"},
        limits={GPU_RESOURCE: shape.ranks_per_pod} if on_gpu else {},
        tolerations=[{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}] if on_gpu else [],
        env=[_authority_variable(model.secret_ref.name)] if model.secret_ref else [],
        labels={label: str(size) for label, size in sizes.items() if size > 1}
        | ({QUEUE_LABEL: queue} if queue else {}),
        container_fields={"envFrom": [{"secretRef": model.secret_ref.to_json()}] if model.secret_ref else []},
        pod_fields={"serviceAccountName": account} if account else {"automountServiceAccountToken": False},
    )
    template = pod_template(service, _with_rdma(workload, rdma) if rdma else workload, overrides)
    if role == "prefill":
        _publish_bootstrap_port(template, BOOTSTRAP_PORT)
    return template


def _authority_variable(secret_name: str) -> Manifest:
    source = {"secretKeyRef": {"name": secret_name, "key": "ca.crt", "optional": True}}
    return {"name": "SPLITSERVE_CA_CERTS", "valueFrom": source}


def _with_rdma(workload: Workload, rdma: RdmaSpec) -> Workload:
    no_tcp = {"name": "UCX_TLS", "value": "^tcp"}  # or NIXL itself would fall back to it, and nobody would know
    return dataclasses.replace(
        workload,
        limits=workload.limits | {rdma.resource: 1},
        capabilities=["IPC_LOCK"],
        annotations={"k8s.v1.cni.cncf.io/networks": rdma.attachment} if rdma.attachment else {},
        env=[*workload.env, no_tcp] if rdma.required else workload.env,
    )


def adapter_sources(model: ModelSpec, mount_path: str = _MODEL_FOLDER) -> tuple[AdapterSource, ...]:
    """The model's adapters, as a worker finds them."""

    def path_of(adapter: AdapterSpec) -> str:
        if adapter.scheme in ("hf", "s3"):
            return adapter.uri.removeprefix("hf://")
        return mount_path + adapter.uri.removeprefix(model.mounted_uri)

    return tuple(AdapterSource(each.name, path_of(each), each.pinned, each.revision) for each in model.adapters or ())


def _source(weights: Located, mount_path: str) -> tuple[str, list[Mount]]:
    """The path by which a worker finds them, and what to mount for it."""
    if weights.scheme in ("hf", "s3"):
        return weights.uri.removeprefix("hf://"), []
    name = mount_path.lstrip("/")
    if weights.scheme == "file":
        return mount_path, [Mount(name, mount_path, {"hostPath": {"path": weights.location, "type": "Directory"}})]
    # All of the claim is mounted, since a folder in a Hugging Face cache links to files outside itself.
    claim, _, folder = weights.location.partition("/")
    source = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
    return f"{mount_path}/{folder}".rstrip("/"), [Mount(name, mount_path, source)]
