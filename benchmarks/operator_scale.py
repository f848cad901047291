"""The operator with hundreds of services, on a real API server: its reaction to an edit, its memory and its writes.

It needs KUBECONFIG for a cluster that you can throw away, with no operator in it. No pod ever gets a node, so every
service stays Stalled, and is looked at more often than one that is Ready.
"""

import argparse
import json
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from splitserve_operator.controller.api import Api
from splitserve_operator.manifests import API_VERSION, Manifest, condition_of

RESYNC_S = 60
PATIENCE_S = 1800
WORKERS_PER_ROLE = 5


def kubectl(*arguments: str) -> None:
    subprocess.run(["kubectl", *arguments], check=True, stdout=subprocess.DEVNULL, timeout=600)


def service(namespace: str, name: str, **options: Any) -> Manifest:
    nowhere = {"pod": {"nodeSelector": {"splitserve.dev/no-such-node": "true"}}}
    role = nowhere | {"replicas": WORKERS_PER_ROLE}
    spec = {
        "model": {"uri": "pvc://weights/model"},
        "prefill": role,
        "decode": role | {"options": options},
        "router": nowhere,
    }
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": API_VERSION, "kind": "InferenceService", "metadata": metadata, "spec": spec}


def wait_until(condition: Callable[[], bool], period_s: float) -> float:
    """The seconds that it took."""
    started_s = time.monotonic()
    while not condition():
        if time.monotonic() - started_s > PATIENCE_S:
            sys.exit(f"nothing came of waiting for {PATIENCE_S} s")
        time.sleep(period_s)
    return time.monotonic() - started_s


def count_requests(port: int) -> tuple[float, float]:
    """Reads and writes, apart from the renewals of its Lease."""
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    calls = [
        each
        for each in samples
        if each.name == "splitserve_operator_api_requests_total" and each.labels["resource"] != "leases"
    ]
    num_reads = sum(each.value for each in calls if each.labels["method"] == "get")
    return num_reads, sum(each.value for each in calls) - num_reads


def time_edit(api: Api, namespace: str, name: str) -> float:
    """Until a pod of the new revision exists, which takes the operator three steps."""
    selector = (
        f"splitserve.dev/service={name},splitserve.dev/role=decode,splitserve.dev/incarnation={WORKERS_PER_ROLE + 1}"
    )
    started_s = time.monotonic()
    api.apply(service(namespace, name, max_sessions=1))
    wait_until(lambda: bool(api.list("Pod", namespace, label_selector=selector)), period_s=0.05)
    return time.monotonic() - started_s


def measure(api: Api, namespace: str, operator: psutil.Process, port: int, num_services: int) -> dict[str, Any]:
    def have_all_stalled() -> bool:
        return all(condition_of(each, "Stalled") for each in api.list("InferenceService", namespace))

    def is_quiet() -> bool:
        _, num_writes = count_requests(port)
        time.sleep(20)
        return count_requests(port)[1] == num_writes and have_all_stalled()

    names = [f"service-{number}" for number in range(num_services)]
    for name in names:
        api.apply(service(namespace, name))
    creation_s = wait_until(have_all_stalled, period_s=5)
    wait_until(is_quiet, period_s=0)

    before, cpu_s = count_requests(port), sum(operator.cpu_times()[:2])
    time.sleep(2 * RESYNC_S)
    after, cpu_s = count_requests(port), sum(operator.cpu_times()[:2]) - cpu_s
    num_pods = len(api.list("Pod", namespace))
    api.use_cache("Pod", [namespace])  # or this script's own polling would keep the API server busy
    reactions_s = []
    for name in names[:: max(num_services // 20, 1)]:
        reactions_s.append(time_edit(api, namespace, name))
        time.sleep(3)  # so that the edits fall all over a resync
    status = Path(f"/proc/{operator.pid}/status").read_text().splitlines()
    return {
        "services": num_services,
        "pods": num_pods,
        "creation_s": round(creation_s),
        "writes_at_rest": after[1] - before[1],
        "reads_per_s_at_rest": round((after[0] - before[0]) / (2 * RESYNC_S), 1),
        "cores_at_rest": round(cpu_s / (2 * RESYNC_S), 2),
        "median_reaction_s": round(statistics.median(reactions_s), 2),
        "longest_reaction_s": round(max(reactions_s), 2),
        "peak_memory_mb": next(round(int(line.split()[1]) * 1024 / 1e6) for line in status if line.startswith("VmHWM")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--log", type=Path, default=Path("/dev/null"), help="Gets the operator's output.")
    arguments = parser.parse_args()
    namespace = f"scale-{secrets.token_hex(2)}"
    kubectl("apply", "--server-side", "--force-conflicts", "-f", str(Path(__file__).parents[1] / "crds"))
    kubectl("wait", "--for=condition=Established", "crd/inferenceservices.splitserve.dev", "crd/podsets.splitserve.dev")
    kubectl("create", "namespace", namespace)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--lease-namespace={namespace}", f"--metrics-port={port}", f"--resync-seconds={RESYNC_S}"]
    command = [sys.executable, "-m", "splitserve_operator", "operator", "--runtime-image=localhost/none:1", *flags]
    with arguments.log.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as operator:
        try:
            print(
                json.dumps(measure(Api(), namespace, psutil.Process(operator.pid), port, arguments.services), indent=2)
            )
        finally:
            operator.terminate()
            kubectl("delete", "namespace", namespace, "--wait=false")


if __name__ == "__main__":
    main()
