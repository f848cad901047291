"""Starts the plan's pods as processes. Only what depends on the place changes: addresses, paths and the device."""

import os
from pathlib import Path
from typing import Any, cast

import msgspec

from splitserve.options import RouterOptions, ServeOptions, to_argv
from splitserve.progress import RELAY_VARIABLE, has_terminal
from splitserve.protocol.service import ROLE_LABEL, SERVICE_STATE_KEY, ServiceState, WorkerAddress
from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.local.machine import Machine, claim_port
from splitserve_operator.local.process import Process
from splitserve_operator.manifests import Manifest, label_of
from splitserve_operator.objects.groups import GROUP_LABEL, NODE_RANK_LABEL
from splitserve_operator.objects.router import state_in
from splitserve_operator.objects.secret import CLUSTER_SECRET_KEY, WORKER_API_KEY
from splitserve_operator.objects.template import THREAD_COUNT_VARIABLES
from splitserve_operator.objects.worker_template import adapter_sources
from splitserve_operator.objects.workers import SLOT_LABEL
from splitserve_operator.resource.options import PATH_OPTIONS, router_options
from splitserve_operator.resource.spec import ServiceSpec, WorkerRole


class Launcher:
    def __init__(self, cluster: MemoryCluster, spec: ServiceSpec, machine: Machine, state_folder: Path) -> None:
        """`cluster` has settled once, so the Secret, the ConfigMap and every slot's first pod are in it."""
        self._spec = spec
        self._machine = machine
        self._folder = state_folder
        self._shapes = {
            _slot_name(pod): spec.shape_of(cast(WorkerRole, label_of(pod, ROLE_LABEL)))
            for pod in cluster.of_kind("Pod")
        }
        self._meetings: dict[str, tuple[str, int]] = {}  # by slot: its latest group, and the port where that meets
        (secret,) = cluster.of_kind("Secret")
        for key, value in secret["stringData"].items():
            (state_folder / key).write_text(value)
        (config_map,) = cluster.of_kind("ConfigMap")
        adapters = {"": adapter_sources(spec.model, spec.model.location.rstrip("/"))}  # here workers have no revision
        self._state = ServiceState(served_model_name=state_in(config_map).served_model_name, adapters=adapters)

    def start_worker(self, pod: Manifest) -> Process:
        container, port = pod["spec"]["containers"][0], claim_port()
        flags, slot, node_rank = _flags_of(container), _slot_name(pod), int(label_of(pod, NODE_RANK_LABEL))
        on_gpu = flags["device"] == "cuda"
        share = self._machine.share(
            list(self._shapes).index(slot),
            [shape.num_ranks for shape in self._shapes.values()],
            on_gpu=on_gpu,
            memory_fraction=float(flags.get("mem-fraction-static", 0)),
        )
        num_ranks = self._shapes[slot].ranks_per_pod  # `serve` divides its threads, and a shared device, among them
        flags |= {
            "host": "127.0.0.1",
            "port": port,
            "engine-port": 0,
            "move-port": 0,
            "disaggregation-bootstrap-port": 0,
            "cluster-secret-file": str(self._folder / CLUSTER_SECRET_KEY),
            "api-key-file": str(self._folder / WORKER_API_KEY),
            "device": "auto" if on_gpu else "cpu",
            "base-gpu-id": share.gpu_id + node_rank * num_ranks * share.gpu_id_step,
            "gpu-id-step": share.gpu_id_step,
            "mem-fraction-static": share.memory_fraction * (1 if share.gpu_id_step else num_ranks),
        }
        if group := label_of(pod, GROUP_LABEL):
            flags["dist-init-addr"] = f"127.0.0.1:{self._meeting_port(slot, group)}"
        for part, weights in self._spec.model.parts.items():
            flags[PATH_OPTIONS[part].replace("_", "-")] = weights.uri if weights.scheme == "s3" else weights.location
        role_spec = getattr(self._spec, label_of(pod, ROLE_LABEL))
        env = _environment(role_spec.pod.env, share.num_threads * num_ranks)
        label = f"{slot}.{node_rank}" if node_rank else slot
        return Process(label, ["serve", *to_argv(ServeOptions, flags)], env, port, self._folder)

    def start_router(self, port: int) -> Process:
        argv = [
            "router",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--cluster-secret-file={self._folder / CLUSTER_SECRET_KEY}",
            f"--service-file={self._folder / SERVICE_STATE_KEY}",
            *to_argv(RouterOptions, router_options(self._spec)),
        ]
        env = _environment(self._spec.router.pod.env, self._machine.num_cores)
        return Process("router", argv, env, port, self._folder)

    def publish(self, worker_urls: list[str]) -> None:
        """Tell the router what, in a cluster, it would learn from the ConfigMap and the pods."""
        state = msgspec.structs.replace(self._state, workers=tuple(WorkerAddress(url=url) for url in worker_urls))
        draft = self._folder / "draft.json"
        draft.write_bytes(msgspec.json.encode(state))
        draft.replace(self._folder / SERVICE_STATE_KEY)

    def _meeting_port(self, slot: str, group: str) -> int:
        if slot not in self._meetings or self._meetings[slot][0] != group:
            self._meetings[slot] = group, claim_port()
        return self._meetings[slot][1]


def fields_without_effect(spec: ServiceSpec) -> list[str]:
    """What the resource sets that only a cluster can honour."""
    cluster_only = {
        "model": {"secretRef", "cache"},
        "runtime": {"image", "imagePullSecrets"},
        "router": {"replicas", "apiKeySecretRef", "tlsSecretRef"},
        "rollout": {"maxSurge", "progressDeadline", "steps", "maxErrorPercent", "maxSlowdownPercent"},
        "prefill": {"autoscaling"},
        "decode": {"autoscaling"},
        "idle": {"after"},
        "scheduling": {"queue", "groupTopologyKey"},
        "network": {"isolate", "gatewayRef", "rdma"},
        "monitoring": {"podMonitor"},
    }
    sections = spec.to_json()
    fields = ["paused"] if sections.pop("paused", False) else []
    for section, values in sections.items():
        fields += [f"{section}.{name}" for name in values if name in cluster_only.get(section, ())]
        pod = values.get("pod", {})
        fields += [f"{section}.pod.{name}" for name in pod if name != "env"]
        fields += [f"{section}.pod.env {each['name']}" for each in pod.get("env", []) if "valueFrom" in each]
    return fields


def _slot_name(pod: Manifest) -> str:
    return f"{label_of(pod, ROLE_LABEL)}-{label_of(pod, SLOT_LABEL)}"


def _flags_of(container: Manifest) -> dict[str, Any]:
    """The inverse of `to_argv`, with `$$` read as the kubelet reads it."""
    flags: dict[str, Any] = {}
    name = ""
    for word in (word.replace("$$", "$") for word in container["args"][1:]):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            flags[name] = value if equals else True
        else:
            flags[name] = [word] if flags[name] is True else [*flags[name], word]
    return flags


def _environment(pod_env: list[Manifest], num_threads: int) -> dict[str, str]:
    threads = dict.fromkeys(THREAD_COUNT_VARIABLES, os.environ.get("OMP_NUM_THREADS", str(num_threads)))
    literals = {each["name"]: each.get("value", "") for each in pod_env if "valueFrom" not in each}
    relay = {RELAY_VARIABLE: "1"} if has_terminal() else {}
    return threads | relay | os.environ | literals
