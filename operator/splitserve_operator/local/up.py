"""`splitserve up`: a resource as supervised local processes, in the foreground."""

import json
import secrets
import shlex
import signal
import tempfile
import textwrap
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx

from splitserve.errors import StartupError
from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.local.launcher import Launcher, fields_without_effect
from splitserve_operator.local.machine import Machine, claim_port
from splitserve_operator.local.process import say
from splitserve_operator.local.supervisor import Supervisor
from splitserve_operator.manifests import name_of
from splitserve_operator.objects.service import Service
from splitserve_operator.resource.files import read_services
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

# The user can read their own files already, and a worker falls back to the CPU where there is no GPU.
_SETTINGS = Settings(
    accelerator="gpu", allowed_host_paths=("/",), allowed=("host-network", "rdma", "service-account=*/*", "gateway=*/*")
)
_TICK_S = 0.2
_STOP_GRACE_S = 10.0
_ANSWER_TIMEOUT_S = 300.0


def up(file: str, *, name: str | None, port: int, question: str | None) -> None:
    service = _choose_service(file, name)
    for part, weights in service.spec.model.parts.items():
        if weights.scheme == "pvc":
            raise StartupError(f"spec.{part}.uri: {weights.uri} exists only in a cluster; use hf://, s3:// or file://")
    # A worker here has no RDMA device to require.
    resource = service.resource | {"spec": service.resource["spec"] | {"network": {}}}
    cluster = MemoryCluster(resource, _SETTINGS, entropy=secrets.token_bytes(32))
    cluster.settle(datetime.now(UTC))
    if not cluster.of_kind("Pod"):
        raise StartupError("every role has 0 replicas, so there is nothing to run")
    port = claim_port(port)
    if ignored := fields_without_effect(service.spec):
        say("up", f"these apply only in a cluster: {', '.join(ignored)}")

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, lambda received, _: signals.append(received))
    with (
        tempfile.TemporaryDirectory(prefix="splitserve-up-") as folder,
        httpx.Client(timeout=2, trust_env=False) as http,
    ):
        supervisor = Supervisor(cluster, Launcher(cluster, service.spec, Machine.detect(), Path(folder)), http, port)
        try:
            _serve(supervisor, signals, service, question)
        finally:
            _stop(supervisor, signals)


def _choose_service(file: str, name: str | None) -> Service:
    resources = read_services(file, _SETTINGS)
    chosen = [resource for resource in resources if name in (None, name_of(resource))]
    if len(chosen) != 1:
        names = ", ".join(map(name_of, resources))
        raise StartupError(f"`up` runs one service, and the file has these: {names}; choose one with --name")
    return Service(chosen[0], checked_spec(chosen[0], _SETTINGS), _SETTINGS)


def _serve(supervisor: Supervisor, signals: list[int], service: Service, question: str | None) -> None:
    while not signals:
        had_served = supervisor.has_served
        supervisor.tick()
        if supervisor.has_served and not had_served:
            arguments = (supervisor.router.url, service.served_model_name, question)
            threading.Thread(target=_announce, args=arguments, daemon=True).start()
        time.sleep(_TICK_S)


def _stop(supervisor: Supervisor, signals: list[int]) -> None:
    """Open streams get a moment to finish. A second Ctrl-C cuts it short."""
    supervisor.terminate()
    deadline_s = time.monotonic() + _STOP_GRACE_S
    while not supervisor.is_stopped() and time.monotonic() < deadline_s and signals.count(signal.SIGINT) < 2:
        time.sleep(_TICK_S / 4)
    supervisor.kill()


def _announce(url: str, model: str, question: str | None) -> None:
    endpoint = f"{url}/v1/chat/completions"
    request = {"model": model, "messages": [{"role": "user", "content": question or "Hello!"}], "max_tokens": 64}
    if path := _pooling_path(url):
        endpoint, request = url + path, {"model": model, "input": question or "Hello!"}
    lines = [f"\n> {question}\n{_ask(endpoint, request | {'temperature': 0})}"] if question else []
    curl = ["curl", endpoint, "-H", "Content-Type: application/json", "-d", json.dumps(request)]
    lines.append(f"\nServing {model} at {url} until Ctrl-C.")
    lines.append(f"{'Watch' if path else 'Chat and watch'} the workers at {url}/ui\nTry:\n  {shlex.join(curl)}\n")
    print("\n".join(lines), flush=True)


def _pooling_path(url: str) -> str | None:
    """The route to try, if the model does not generate."""
    try:
        info = httpx.get(f"{url}/model_info", timeout=_ANSWER_TIMEOUT_S, trust_env=False).json()
    except (httpx.TransportError, ValueError):
        return None
    return None if info.get("is_generation", True) else "/v1/classify" if info.get("labels") else "/v1/embeddings"


def _ask(endpoint: str, request: dict[str, object]) -> str:
    try:
        response = httpx.post(endpoint, json=request, timeout=_ANSWER_TIMEOUT_S, trust_env=False)
    except httpx.TransportError as error:
        return f"(no answer: {error})"
    if not response.is_success:
        return f"(no answer: {response.status_code} {response.text})"
    if "data" in response.json():
        return textwrap.shorten(json.dumps(response.json()["data"][0]), 200, placeholder=" ...")
    return str(response.json()["choices"][0]["message"]["content"])
