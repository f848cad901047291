"""Plays the kubelet for the plan: starts its pods as processes, and reports how they are doing."""

import time
from datetime import UTC, datetime

import httpx

from splitserve.errors import StartupError
from splitserve.protocol.service import FOLLOWER_LABEL
from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.local.launcher import Launcher
from splitserve_operator.local.process import Process, say
from splitserve_operator.manifests import Manifest, label_of, name_of
from splitserve_operator.objects.groups import DP_SIZE_LABEL, size_label
from splitserve_operator.planning.rollout import REPLACEMENT_BACKOFF_S


class Supervisor:
    def __init__(self, cluster: MemoryCluster, launcher: Launcher, http: httpx.Client, port: int) -> None:
        self._cluster = cluster
        self._launcher = launcher
        self._http = http
        self._port = port
        self._workers: dict[str, Process] = {}  # by pod name
        self._published_urls: list[str] = []
        launcher.publish([])
        self.router = launcher.start_router(port)
        self.has_served = False

    def tick(self) -> None:
        for process in self._running():
            process.refresh(self._http)
            if process.has_ended and not self.has_served:
                raise StartupError(f"{process.label} could not start: {process.cause_of_end}")
            if process.has_ended:
                say("up", f"{process.label} ended and will be replaced: {process.cause_of_end}")
        if self.router.has_ended and time.monotonic() - self.router.started_s >= REPLACEMENT_BACKOFF_S:
            self.router = self._launcher.start_router(self._port)
        self._follow_plan()
        leaders = (self._workers[name_of(pod)] for pod in self._leaders())
        urls = [leader.url for leader in leaders if not leader.has_ended]
        if urls != self._published_urls:
            self._launcher.publish(urls)
            self._published_urls = urls
        self.has_served = self.has_served or self._router_has_every_worker()

    def terminate(self) -> None:
        for process in self._running():
            process.terminate()

    def is_stopped(self) -> bool:
        for process in self._running():
            process.refresh(self._http)
        return not self._running()

    def kill(self) -> None:
        for process in self._running():
            process.kill()

    def _running(self) -> list[Process]:
        return [process for process in (self.router, *self._workers.values()) if not process.has_ended]

    def _leaders(self) -> list[Manifest]:
        return [pod for pod in self._cluster.of_kind("Pod") if not label_of(pod, FOLLOWER_LABEL)]

    def _follow_plan(self) -> None:
        if self._workers and all(worker.is_ready for worker in self._workers.values()):
            return  # neither the resource nor a count can change here, so the plan has nothing to add
        for name, worker in self._workers.items():
            self._cluster.objects["Pod", name]["status"] = _pod_status(worker)
        self._cluster.settle(datetime.now(UTC))
        pods = {name_of(pod): pod for pod in self._cluster.of_kind("Pod")}
        for name in self._workers.keys() - pods.keys():
            self._workers.pop(name).kill()
        for name, pod in pods.items():
            if name not in self._workers:
                self._workers[name] = self._launcher.start_worker(pod)
                say("up", f"started {self._workers[name].label} as {name}")

    def _router_has_every_worker(self) -> bool:
        if not self.router.is_ready or not all(worker.is_ready for worker in self._workers.values()):
            return False
        try:
            known = self._http.get(f"{self.router.url}/workers").json()["workers"]
        except httpx.TransportError:
            return False
        num_engines = sum(size_label(pod, DP_SIZE_LABEL) for pod in self._leaders())
        return sum(engine["state"] == "ready" for engine in known) == num_engines


def _pod_status(worker: Process) -> Manifest:
    ready = {"type": "Ready", "status": str(worker.is_ready)}
    return {"phase": "Failed" if worker.has_ended else "Running", "conditions": [ready]}
