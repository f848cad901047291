"""The pod template of a role's workers: their flags, weights, ports and devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from splitserve.options import ServeOptions, from_mapping, to_argv
from splitserve.options.adapters import AdapterSource
from splitserve_operator.manifests import GROUP, Manifest
from splitserve_operator.objects.groups import DP_SIZE_LABEL, GROUP_SIZE_LABEL, QUEUE_LABEL, RENDEZVOUS_PORT
from splitserve_operator.objects.secret import CLUSTER_SECRET_KEY, WORKER_API_KEY
from splitserve_operator.objects.service import Service
from splitserve_operator.objects.template import HTTP_PORT, SECRET_FOLDER, Mount, Workload, pod_template
from splitserve_operator.resource.options import PATH_OPTIONS, REVISION_OPTIONS
from splitserve_operator.resource.spec import AdapterSpec, Located, ModelSpec, Part, RdmaSpec, WorkerRole

ENGINE_PORT = 30001
BOOTSTRAP_PORT = 8998
GPU_RESOURCE = "nvidia.com/gpu"
BOOTSTRAP_PORT_LABEL = f"{GROUP}/bootstrap-port"
BOOTSTRAP_PORT_ANNOTATION = "sglang.ai/bootstrap-port"
_MODEL_FOLDER = "/model"
_DRAFT_FOLDER = "/draft"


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
    options |= service.options[role]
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
        publish_bootstrap_port(template, BOOTSTRAP_PORT)
    return template


def publish_bootstrap_port(template: Manifest, port: int) -> None:
    template["metadata"]["labels"][BOOTSTRAP_PORT_LABEL] = str(port)
    template["metadata"]["annotations"][BOOTSTRAP_PORT_ANNOTATION] = str(port)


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
